// The browser of traces. A model's text is only ever set as textContent.
const byId = (id) => document.getElementById(id);
const studies = JSON.parse(byId("traces").textContent);
const study = () => studies[byId("study").value];
const shown = () => [...new Set(["unsteered", byId("control").value])];

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function offer(id, options) {
  byId(id).replaceChildren(...options.map(([text, value]) => new Option(text, value)));
}

function column(control, response) {
  const section = document.createElement("section");
  section.append(element("h3", control));
  if (!response) {
    section.append(element("p", "Not run on this question.", "note"));
    return section;
  }
  const facts = [
    response.given === null ? "No answer" : `${response.correct ? "Right" : "Wrong"}: ${response.given}`,
    `${response.thinking_tokens} thinking tokens`,
    `${response.reflection_steps} of ${response.steps} steps reflect`,
    response.cut_off && "cut off",
    response.confidence !== null && `confidence ${response.confidence.toFixed(2)}`,
  ];
  section.append(element("p", facts.filter(Boolean).join(" · "), "note"));
  for (const [text, reflects] of response.thinking) {
    section.append(element("p", text, reflects ? "step reflection" : "step"));
  }
  section.append(element("p", response.answer, "answer"));
  return section;
}

function showQuestion() {
  const question = study().questions[byId("question").value];
  byId("prompt").textContent = question ? `${question.prompt}\n\nAnswer: ${question.gold}` : "None.";
  const columns = question ? shown().map((name) => column(name, question.responses[name])) : [];
  byId("pair").replaceChildren(...columns);
}

function listQuestions() {
  const { questions, total } = study();
  const [filter, before] = [byId("filter").value, byId("question").value];
  const options = questions.flatMap(({ row, prompt, responses }, index) => {
    const [plain, other] = [responses.unsteered, responses[byId("control").value]];
    const change = plain && other && plain.correct !== other.correct && (other.correct ? "gained" : "lost");
    return other && [change, "all"].includes(filter) ? [[`${row}: ${prompt.slice(0, 70)}`, `${index}`]] : [];
  });
  offer("question", options);
  if (options.some(([, value]) => value === before)) byId("question").value = before;
  byId("count").textContent =
    `${options.length} listed. This page holds the first sample for ${questions.length} of ` +
    `${total} questions. Reflection steps are yellow.`;
  showQuestion();
}

function listControls() {
  const steered = study().controls.filter((name) => name !== "unsteered");
  offer("control", (steered.length ? steered : ["unsteered"]).map((name) => [name, name]));
  listQuestions();
}

offer("study", studies.map(({ title }, index) => [title, index]));
byId("study").onchange = listControls;
byId("control").onchange = byId("filter").onchange = listQuestions;
byId("question").onchange = showQuestion;
listControls();
