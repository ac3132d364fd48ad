
// Recompute one decision as its concepts are moved. Only the head's weights are needed.
function setUpSliders(box, { classes, terms }) {
  const { logits, rectified, sliders, flips } = JSON.parse(box.dataset.case);
  const add = (parent, name, properties) => parent.appendChild(Object.assign(document.createElement(name), properties));
  const signed = (value) => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
  const counted = (activation) => (rectified ? Math.max(0, activation) : activation);
  function flipped(name, concept) {
    const change = flips[name]?.changes.find((change) => change.concept === concept);
    return change && Number(flips[name].printed ?? change.after);
  }

  const rows = sliders.map(({ concept, activation, evidence }) => {
    const label = add(box.querySelector(".sliders"), "label");
    const reached = Object.keys(flips).map((name) => flipped(name, concept) ?? 0);
    const max = Math.ceil(Math.max(4, ...[activation, ...reached].map(Math.abs)));
    add(label, "span").append(conceptLink(concept, evidence));
    const input = add(label, "input", { type: "range", autocomplete: "off", min: -max, max, step: "any", value: activation });
    const weights = terms.map((own) => own.find((term) => term.concept === concept)?.weight ?? 0);
    return { concept, activation, label, input, weights, figure: add(label, "span", { className: "number" }) };
  });

  function update() {
    const scores = [...logits];
    for (const { activation, label, input, weights, figure } of rows) {
      const change = input.valueAsNumber - activation;
      weights.forEach((weight, k) => (scores[k] += weight * (counted(input.valueAsNumber) - counted(activation))));
      figure.textContent = signed(input.valueAsNumber);
      label.classList.toggle("match", Math.abs(change) > 1e-9);
    }
    const order = [...scores.keys()].sort((a, b) => scores[b] - scores[a]);
    const odds = scores.map((score) => Math.exp(score - scores[order[0]]));
    const total = odds.reduce((sum, value) => sum + value);
    box.querySelector("output").value = classes[order[0]];
    const table = box.querySelector(".ranking");
    table.replaceChildren();
    for (const k of order.slice(0, 5)) {
      const [row, percent] = [add(table, "tr"), (100 * odds[k]) / total];
      add(row, "td", { textContent: classes[k] });
      add(add(row, "td", { className: "range" }), "span").style.width = `${percent}%`;
      add(row, "td", { className: "number", textContent: `${percent.toFixed(1)}%` });
    }
  }

  for (const button of box.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      for (const { concept, activation, input } of rows) input.value = flipped(button.value, concept) ?? activation;
      update();
    });
  }
  box.addEventListener("input", update);
  addEventListener("pageshow", update);
  box.hidden = false;
  update();
}

const head = JSON.parse(document.querySelector("#head")?.textContent ?? "null");
document.querySelectorAll(".what-if").forEach((box) => setUpSliders(box, head));
