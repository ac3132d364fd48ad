"use strict";

const token = new URLSearchParams(location.search).get("token");
const $ = (selector) => document.querySelector(selector);
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 1 : 0)}%`;
const counted = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;
const ranged = ({ value, low, high }) => `${value.toFixed(2)} (${low.toFixed(2)} to ${high.toFixed(2)})`;
const MOST_LISTED = 300;

// The server's overview, and how far each concept has got.
const state = { overview: null, progress: new Map(), person: "" };

// Children that are strings become text, never markup.
function element(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children);
  return node;
}

async function call(action, said = {}) {
  const body = JSON.stringify({ by: state.person, ...said });
  let response;
  try {
    response = await fetch(`/api/${action}?token=${token}`, { method: "POST", body, keepalive: action === "answers" });
  } catch {
    throw new Error("The server does not answer. All that is marked is saved. Start cbmflow review again to go on.");
  }
  const answer = await response.json().catch(() => ({ error: "Open the address that cbmflow review last printed." }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function complain(error) {
  Object.assign($("#problem"), { textContent: error?.message ?? "", hidden: !error });
}

// What a person does is carried out in their order, however fast they are.
let queue = Promise.resolve();
const inTurn = (deed) => (queue = queue.then(deed).then(() => complain(null), complain));

function listEntry({ name, standing, share }) {
  const { answers, truth, outcome, done } = state.progress.get(name) ?? {};
  const parts = [standing];
  if (answers) parts.push(counted(answers, "answer"));
  if (truth?.overall) parts.push(`${truth.by === "model" ? "model-labelled " : ""}truth ${truth.overall.value.toFixed(2)}`);
  if (done) parts.push({ holds: "✔ holds", fails: "✖ fails", open: "done" }[outcome]);
  const button = element(
    "button",
    { type: "button", ariaCurrent: String(name === asking.concept?.name), onclick: () => inTurn(() => openConcept(name)) },
    element("span", {}, name),
    element("span", { className: "muted" }, share ? percent(share) : ""),
    element("span", { className: `muted ${done ? outcome : standing}` }, parts.join(" · ")),
  );
  return element("li", {}, button);
}

function drawList() {
  const query = $("#search").value.trim().toLowerCase();
  const found = state.overview.concepts.filter(({ name }) => name.toLowerCase().includes(query));
  const rest = found.length > MOST_LISTED ? [`Search for the other ${found.length - MOST_LISTED}.`] : [];
  $("#concepts").replaceChildren(...found.slice(0, MOST_LISTED).map(listEntry), ...rest);
}

async function refresh() {
  const { version, person, edits, new_answers: answers } = (state.overview = await call("overview"));
  state.person ||= person;
  $("#version").textContent = `version ${version}`;
  const news = [answers && counted(answers, "new answer"), edits.length && counted(edits.length, "edit")].filter(Boolean);
  $("#unlearned").textContent = news.length ? `Saved: ${news.join(" and ")}` : "";
  $("#retrain").disabled = !news.length || isRetraining;
  const takeBack = (id) => inTurn(() => call("edit", { kind: "undo", id }).then(reopen));
  const entry = ({ id, what }) =>
    element("li", {}, what, element("button", { type: "button", onclick: () => takeBack(id) }, "Take back"));
  $("#edits").replaceChildren(...edits.map(entry));
  drawList();
}

async function measure(name) {
  state.progress.set(name, await call("progress", { concept: name }));
  if (name === asking.concept?.name) drawTruth();
  drawList();
}

// After the concepts have changed. It stays with `name` if that is still among them.
async function reopen(name) {
  await refresh();
  const { concepts } = state.overview;
  const has = (wanted) => concepts.some((concept) => concept.name === wanted);
  await openConcept([name, asking.concept?.name].find(has) ?? concepts[0].name);
}

async function measureAll() {
  for (const { name, answered } of state.overview.concepts) if (answered) await measure(name);
}

// Asks who and why, and hands that to `save`. A refusal is shown in the form, which keeps what was typed.
function openEditor(title, needsName, save) {
  const [editor, form] = [$("#editor"), $("#editor form")];
  form.reset();
  $("#editor-title").textContent = title;
  $("#editor [role=alert]").textContent = "";
  $("#naming").hidden = !(form.elements.name.required = needsName);
  form.elements.by.value = state.person;
  form.onsubmit = async (event) => {
    if (event.submitter?.value === "") return;
    event.preventDefault();
    const said = Object.fromEntries(new FormData(form));
    state.person = said.by;
    try {
      await save(said);
      editor.close();
    } catch (error) {
      $("#editor [role=alert]").textContent = error.message;
    }
  };
  editor.showModal();
}

for (const button of document.querySelectorAll("[data-edit]")) {
  button.onclick = () => {
    const [kind, concept] = [button.dataset.edit, asking.concept.name];
    const title = kind === "add" ? "Add a concept" : `${button.textContent} “${concept}”`;
    openEditor(title, kind !== "ban", async (said) => {
      await call("edit", { kind, concept, ...said });
      inTurn(() => reopen(said.name.trim().replace(/\s+/g, " ")));
    });
  };
}
$("#search").oninput = drawList;
