
let isRetraining = false;

function table(heads, rows) {
  const row = (kind, cells) => element("tr", {}, ...cells.map((cell) => element(kind, {}, cell)));
  return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}

function beforeAndAfter({ before, after }) {
  const heads = (first) => [first, `Before: version ${before.version}`, `After: version ${after.version}`];
  const both = (name, read) => [name, read(before), read(after)];
  const metric = (name) => (side) => (name in side.metrics ? `${(100 * side.metrics[name]).toFixed(1)}%` : "unknown");
  const rule = (label) => (side) =>
    side.rules[label].map(({ concept, weight }) => `${weight.toFixed(1)} × ${concept}`).join(", ") || "no concept";
  const truth = (name) => (side) => {
    const { standing, truth } = side.concepts[name];
    return [standing ?? "not there", truth?.overall && ranged(truth.overall)].filter(Boolean).join(", ");
  };
  const standings = ["confirmed", "supported", "unsupported", "unnamed"];
  const names = Object.keys(after.concepts);
  return [
    table(heads(""), [
      both("Validation accuracy", metric("val_accuracy")),
      both("Test accuracy", metric("accuracy")),
      ...standings.map((standing) => both(`Decisions on ${standing} concepts`, metric(`evidence_${standing}`))),
    ]),
    ...(names.length ? [element("h3", {}, "Truth"), table(heads("Concept"), names.map((name) => both(name, truth(name))))] : []),
    element("h3", {}, "Rules"),
    table(heads("Class"), Object.keys(after.rules).map((label) => both(label, rule(label)))),
  ];
}

function outcome(status) {
  const { version, champion, gate, verdict, report, edits } = status;
  const button = (text, onclick) => element("button", { type: "button", onclick }, text);
  const promote = () =>
    openEditor(`Make version ${version} the champion`, false, (said) =>
      call("promote", { ...said, version }).then(followRetraining),
    );
  const actions = [button("Hide", () => ($("#retraining").hidden = true))];
  if (champion !== version) actions.unshift(button("Make it the champion", promote));
  const stale = edits.filter((edit) => edit.status === "stale");
  return [
    element("h2", {}, `Version ${version} ${champion === version ? "is the champion" : "is held for you to decide"}`),
    element("p", {}, gate?.reason ?? ""),
    ...stale.map(({ what, detail }) => element("p", { className: "fails" }, `Not applied: ${what}. ${detail}`)),
    element("p", { className: "muted" }, `${verdict.headline}. The audit is in ${report}`),
    element("p", { className: "actions" }, ...actions),
    ...beforeAndAfter(status),
  ];
}

async function followRetraining() {
  const [status, wasRunning, panel] = [await call("retraining"), isRetraining, $("#retraining")];
  isRetraining = status.state === "running";
  panel.hidden = status.state === "idle";
  if (isRetraining) {
    const title = element("p", {}, element("b", {}, "Retraining. "), "You can go on answering.");
    panel.replaceChildren(title, element("progress"), element("pre", { className: "muted" }, status.progress.at(-1) ?? "Starting"));
    $("#retrain").disabled = true;
    setTimeout(() => followRetraining().catch(complain), 500);
    return;
  }
  if (status.state === "failed") panel.replaceChildren(element("p", { className: "fails" }, `The retrain failed. ${status.error}`));
  if (status.state === "done") panel.replaceChildren(...outcome(status));
  if (wasRunning) {
    // The grid stays, as a person may be halfway through it.
    await refresh();
    const current = state.overview.concepts.find(({ name }) => name === asking.concept.name);
    if (current) drawQuestion((asking.concept = current));
    else inTurn(reopen);
    await measureAll();
  }
}

$("#retrain").onclick = () => inTurn(() => call("retrain")).then(followRetraining).catch(complain);
