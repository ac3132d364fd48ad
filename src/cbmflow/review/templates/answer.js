
// The grid on show: `images` has each one's weight by its hash. The grid after it is loaded meanwhile.
const asking = { concept: null, images: {}, answers: {}, coming: null };
// For each thing that was saved, the grid as it was before, and the images that it answered.
const undoable = [];

const pictureAt = (size, sha256) => `/pictures/${size}/${sha256}?token=${token}`;
const isPattern = () => asking.concept.standing === "unnamed";
const tiles = () => [...document.querySelectorAll(".tile")];

function drawQuestion({ name, standing, share, note }) {
  $("#question").textContent = isPattern() ? `What do these have in common? They define ${name}.` : `Which show “${name}”?`;
  const weight = share ? `${percent(share)} of the decisions rests on it.` : standing === "dropped" || standing === "new" ? "" : "No rule uses it.";
  $("#about").textContent = `${weight} ${isPattern() ? "If you can name it, your answers will then test that name." : note}`;
  Object.assign($("[data-edit=rename]"), { textContent: isPattern() ? "Name" : "Rename", hidden: standing === "dropped" });
  $("[data-edit=rename]").classList.toggle("main", isPattern());
  $("[data-edit=ban]").hidden = standing === "dropped";
  $("#keys").hidden = $("#truth").hidden = isPattern();
}

function drawTruth() {
  const { truth, outcome, advice, done } = state.progress.get(asking.concept.name) ?? {};
  const parts = [];
  if (truth?.overall) {
    const { value, low, high } = truth.overall;
    const [range, mark] = [element("span"), element("i")];
    Object.assign(range.style, { left: `${100 * low}%`, right: `${100 - 100 * high}%` });
    mark.style.left = `${100 * value}%`;
    const within = truth.within_classes ? `Within classes ${ranged(truth.within_classes)}. ` : "";
    const from = `From ${truth.yes} yes and ${truth.no} no${truth.by === "model" ? ", model-labelled" : ""}. 0.5 is chance.`;
    parts.push(element("b", {}, `Truth ${ranged(truth.overall)}`), element("span", { className: "scale" }, range, mark));
    parts.push(element("span", { className: "muted" }, within + from));
  }
  $("#truth").replaceChildren(...parts, element("p", { className: done ? outcome : "" }, advice ?? ""));
  $("#skip").classList.toggle("main", Boolean(done));
  $("#next").classList.toggle("main", !done);
}

function tile(sha256, place) {
  const button = (className, label, content, onclick) =>
    element("button", { type: "button", className, ariaLabel: label, title: className === "picture" ? "" : label, onclick }, content);
  const image = element("img", { src: pictureAt("tile", sha256), alt: "" });
  const node = element(
    "div",
    { className: "tile" },
    button("picture", `Picture ${place + 1}`, image, () => (isPattern() ? enlarge(sha256) : toggle(sha256, "yes"))),
    button("corner enlarge", "Enlarge", "⤢", () => enlarge(sha256)),
  );
  if (!isPattern()) node.append(button("corner unsure", "Can’t tell", "?", () => toggle(sha256, "unsure")));
  node.dataset.image = sha256;
  return node;
}

function drawMarks() {
  for (const node of tiles()) {
    const answer = asking.answers[node.dataset.image];
    if (answer) node.dataset.answer = answer;
    else delete node.dataset.answer;
    node.firstChild.ariaPressed = isPattern() ? null : { yes: "true", unsure: "mixed" }[answer] ?? "false";
  }
  $("#next").textContent = Object.values(asking.answers).some(Boolean) ? "The rest do not show it" : "None shows it";
  $("#undo").disabled = !undoable.length;
}

// Resolves once the grid's pictures are in the browser too.
async function fetchGrid(concept, skipped) {
  const images = await call("grid", { concept, skipped });
  const load = (sha256) => element("img", { src: pictureAt("tile", sha256) }).decode().catch(() => {});
  return { images, loaded: Promise.all(Object.keys(images).map(load)) };
}

function showGrid(concept, images, answers = {}) {
  Object.assign(asking, { concept, images, answers });
  const hashes = Object.keys(images);
  drawQuestion(concept);
  $("#grid").replaceChildren(...hashes.map(tile));
  $("#next").hidden = isPattern() || !hashes.length;
  drawMarks();
  drawTruth();
  drawList();
  $(".picture")?.focus({ preventScroll: true });
  if ($("#question").getBoundingClientRect().top < 0) $("#question").scrollIntoView();
  history.replaceState(null, "", `#${encodeURIComponent(concept.name)}`);
  asking.coming = isPattern() ? null : fetchGrid(concept.name, hashes).catch(() => null);
}

async function openConcept(name) {
  showGrid(state.overview.concepts.find((concept) => concept.name === name), (await fetchGrid(name, [])).images);
  if (!isPattern()) measure(name).catch(complain);
}

// Nothing is shown as answered before the server has it on disk.
async function save(answers, only_open = false) {
  const { concept, images, answers: before } = asking;
  const changed = await call("answers", { concept: concept.name, answers, weights: images, only_open });
  undoable.push({ concept, images, before, changed });
  asking.answers = { ...before, ...answers };
}

const recount = (name) => Promise.all([measure(name), refresh()]).catch(complain);

const toggle = (sha256, answer) =>
  inTurn(async () => {
    if (!(sha256 in asking.images)) return;
    await save({ [sha256]: asking.answers[sha256] === answer ? null : answer });
    drawMarks();
    refresh().catch(complain);
  });

// A second press, before the next grid is on show, must not answer that grid unseen.
let isFinishing = false;
function finishGrid() {
  if (isFinishing || $("#next").hidden) return;
  isFinishing = true;
  const seen = asking.images;
  inTurn(async () => {
    const { concept, images, answers, coming } = asking;
    if (images !== seen) return;
    // Another tab may have marked some of the rest.
    const rest = Object.keys(images).filter((sha256) => !answers[sha256]);
    await save(Object.fromEntries(rest.map((sha256) => [sha256, "no"])), true);
    const next = (await coming) ?? (await fetchGrid(concept.name, []));
    showGrid(concept, next.images);
    recount(concept.name);
    await next.loaded;
  }).then(() => setTimeout(() => (isFinishing = false), 300));
}

const undo = () =>
  inTurn(async () => {
    if (!undoable.length) return;
    const { concept, images, before, changed } = undoable.at(-1);
    const answers = Object.fromEntries(changed.map((sha256) => [sha256, before[sha256] ?? null]));
    await call("answers", { concept: concept.name, answers, weights: images });
    undoable.pop();
    showGrid(concept, images, before);
    recount(concept.name);
  });

const nextConcept = () =>
  inTurn(() => {
    const names = state.overview.concepts.map(({ name }) => name);
    const place = names.indexOf(asking.concept.name);
    const later = [...names.slice(place + 1), ...names.slice(0, place + 1)];
    return openConcept(later.find((name) => !state.progress.get(name)?.done) ?? later[0]);
  });

function enlarge(sha256) {
  const dialog = $("#enlarged");
  dialog.querySelector("img").src = pictureAt("large", sha256);
  for (const button of dialog.querySelectorAll("button")) button.hidden = isPattern() && button.value !== "";
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue && asking.answers[sha256] !== dialog.returnValue && toggle(sha256, dialog.returnValue);
  dialog.showModal();
}

function onKey(event) {
  if (event.altKey || $("dialog[open]") || event.target.matches("input")) return;
  const key = event.key.toLowerCase();
  if ((event.ctrlKey || event.metaKey) && key !== "z") return;
  const all = tiles();
  const place = all.indexOf(event.target.closest(".tile"));
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const move = (by) => () => all[place < 0 ? 0 : place + by]?.firstChild.focus();
  const deeds = { z: undo, n: nextConcept, arrowleft: move(-1), arrowright: move(1), arrowup: move(-columns), arrowdown: move(columns) };
  if (place >= 0) {
    const sha256 = all[place].dataset.image;
    deeds.e = () => enlarge(sha256);
    if (!isPattern()) deeds["?"] = deeds["/"] = () => toggle(sha256, "unsure");
    if (!isPattern() && event.target.matches(".picture")) deeds.enter = finishGrid;
  }
  if (!(key in deeds)) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) deeds[key]();
}

$("#next").onclick = finishGrid;
$("#undo").onclick = undo;
$("#skip").onclick = nextConcept;
document.addEventListener("keydown", onKey);
inTurn(() => reopen(decodeURIComponent(location.hash.slice(1))))
  .then(() => Promise.all([followRetraining(), measureAll()]))
  .catch(complain);
