// Everything that the model or the server wrote is set as textContent, never as markup.
const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.cloneNode(true);
const [dial, scale, button, summary] = ["dial", "scale", "ask", "summary"].map(byId);

let efforts = [];
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (pending + read.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection was lost");
}

class Column {
  constructor(id, title) {
    byId(id).replaceChildren(copyOf("column"));
    [this.title, this.counts, this.steps, this.answer] = byId(id).children;
    this.title.textContent = title;
    this.counts.textContent = "Waiting";
    this.thinking = "";
  }

  think(text) {
    this.thinking += text;
    const steps = this.thinking.split("\n\n").map((step) => step.trim()).filter(Boolean);
    for (let index = Math.max(this.steps.children.length - 1, 0); index < steps.length; index++) {
      if (!this.steps.children[index]) this.steps.append(copyOf("step").firstElementChild);
      this.steps.children[index].querySelector(".text").textContent = steps[index];
    }
  }

  mark(steps) {
    steps.slice(0, this.steps.children.length).forEach(({ reflection, settled }, index) => {
      const step = this.steps.children[index];
      step.classList.toggle("reflection", reflection);
      step.querySelector(".label").hidden = !reflection;
      step.querySelector(".reading").hidden = settled === null;
      step.querySelector(".value").textContent = `settled ${settled?.toFixed(2)}`;
      step.querySelector("progress").value = settled ?? 0;
    });
  }

  async follow(body, signal) {
    const start = performance.now();
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
    const result = { cutOff: false };
    for await (const { choices, usage } of chunksOf(response)) {
      result.seconds = (performance.now() - start) / 1000;
      const time = `${result.seconds.toFixed(1)} s`;
      this.counts.textContent = `Writing, ${time}`;
      for (const { delta, steps, finish_reason } of choices) {
        if (delta.reasoning) this.think(delta.reasoning);
        if (delta.content) this.answer.append(delta.content);
        if (steps) this.mark(steps);
        result.cutOff ||= finish_reason === "length";
      }
      if (usage) {
        const { reasoning_tokens, reflection_steps } = usage.completion_tokens_details;
        result.tokens = usage.completion_tokens;
        this.counts.textContent =
          `${reasoning_tokens} thinking tokens, ${result.tokens} in all · ` +
          `reflections: ${reflection_steps} · ${time}${result.cutOff ? " · cut off" : ""}`;
      }
    }
    return result;
  }
}

function setting() {
  const value = Number(dial.value);
  return scale.value === "effort"
    ? { label: efforts[value], fields: { reasoning_effort: efforts[value] } }
    : { label: value.toFixed(2), fields: { reflection_strength: value } };
}

function showSetting() {
  byId("setting").textContent = setting().label;
}

function resetDial() {
  const range = scale.value === "effort"
    ? { min: 0, max: efforts.length - 1, step: 1, value: Math.max(efforts.indexOf("low"), 0) }
    : { min: -1.2, max: 1.2, step: 0.04, value: -0.48 };
  Object.assign(dial, range);
  showSetting();
}

function say(text, isError = false) {
  summary.textContent = text;
  summary.classList.toggle("error", isError);
}

function saving(plain, steered) {
  const tokens = plain.tokens - steered.tokens;
  const seconds = plain.seconds - steered.seconds;
  const share = Math.round((100 * Math.abs(tokens)) / plain.tokens);
  return (
    `${Math.abs(tokens)} tokens (${share}%) ${tokens < 0 ? "more" : "saved"} and ` +
    `${Math.abs(seconds).toFixed(1)} s ${seconds < 0 ? "more" : "saved"}, in this one sample`
  );
}

async function compare() {
  const shared = {
    messages: [{ role: "user", content: byId("question").value }],
    seed: Math.floor(Math.random() * 2 ** 31), // the same draws, so that only the dial differs
    stream: true,
    stream_options: { include_usage: true },
    include_steps: true,
  };
  const { label, fields } = setting();
  const results = await Promise.all([
    new Column("unsteered", "Unsteered").follow({ ...shared, reasoning_effort: "high" }, running.signal),
    new Column("steered", `Steered, ${scale.value} ${label}`).follow({ ...shared, ...fields }, running.signal),
  ]);
  say(saving(...results));
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model.id;
    efforts = model.efforts;
    const scales = efforts.includes("low") ? ["effort", "strength"] : ["strength", "effort"];
    scale.replaceChildren(...scales.map((name) => new Option(name)));
    resetDial();
    button.disabled = false;
    say("");
  } catch (error) {
    say(error.message, true);
  }
}

document.forms[0].addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  button.textContent = "Stop";
  say("");
  try {
    await compare();
  } catch (error) {
    say(running.signal.aborted ? "Stopped" : error.message, !running.signal.aborted);
    running.abort();
  }
  running = null;
  button.textContent = "Ask";
});
dial.addEventListener("input", showSetting);
scale.addEventListener("change", resetDial);
byId("key").addEventListener("change", connect);
connect();
