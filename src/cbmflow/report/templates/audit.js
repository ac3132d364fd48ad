"use strict";

// Search, filters and paging for the entries that share a parent with `controls`.
function setUpFinder(controls) {
  const search = controls.querySelector("input");
  const filters = [...controls.querySelectorAll("select")];
  const more = controls.querySelector("button");
  const plain = (text) => text.toLowerCase().replaceAll("_", " ");
  const entries = [...controls.parentElement.querySelectorAll(".entry")].map((node) => ({
    node,
    text: plain(node.textContent),
    title: plain(node.firstElementChild.textContent),
  }));
  let limit = Number(controls.dataset.page);

  function update() {
    const query = plain(search.value.trim());
    const passes = ({ node, text }) =>
      text.includes(query) &&
      filters.every(({ value, dataset }) => !value || JSON.parse(node.dataset[dataset.key]).includes(value));
    // An entry that has the name itself comes before those that only mention it.
    const rank = ({ title }) => (!query || title.trim() === query ? 0 : title.includes(query) ? 1 : 2);
    const matches = entries.filter(passes).sort((a, b) => rank(a) - rank(b));
    const shown = matches.slice(0, limit);
    for (const { node } of entries) node.hidden = true;
    for (const entry of shown) {
      entry.node.hidden = false;
      entry.node.style.order = rank(entry);
      for (const term of entry.node.querySelectorAll(".term")) {
        term.classList.toggle("match", query !== "" && plain(term.firstElementChild.textContent).includes(query));
      }
    }
    controls.querySelector("output").value = matches.length ? `${shown.length} of ${matches.length}` : "No match";
    more.hidden = shown.length === matches.length;
  }

  controls.addEventListener("input", update);
  more.addEventListener("click", () => {
    limit = Infinity;
    update();
  });
  controls.hidden = false;
  update();
}

const shownAs = (concept, evidence) => (evidence === "unsupported" ? `${concept} (unsupported)` : concept);

// The weights of two classes: one on each side, with their concepts between them.
function setUpFlow(card) {
  const named = ({ concept, weight, evidence }) => ({ concept: shownAs(concept, evidence), weight });
  const rules = JSON.parse(card.querySelector("script").textContent).map((terms) => terms.map(named));
  const choices = [...card.querySelectorAll("select")];
  const svg = card.querySelector("svg");
  const [width, row, most, label, node] = [1100, 24, 12, 150, 170];

  function add(name, attributes, text, parent = svg) {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, name));
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    if (text !== undefined) element.textContent = text;
    return element;
  }

  function draw() {
    const terms = choices.map((choice) => rules[choice.selectedIndex]);
    const sides = terms.map((own) => new Map(own.map(({ concept, weight }) => [concept, weight])));
    const strongest = (own) => [...own].sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight)).slice(0, most);
    const concepts = [...new Set(terms.flatMap(strongest).map(({ concept }) => concept))];
    const place = (concept) => Number(sides[1].has(concept)) - Number(sides[0].has(concept));
    concepts.sort((a, b) => place(a) - place(b));
    const height = Math.max(concepts.length, 4) * row + 10;
    const scale = (row - 5) / Math.max(1e-9, ...terms.flat().map(({ weight }) => Math.abs(weight)));
    svg.replaceChildren();
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    const stripes = add("pattern", { id: "stripes", width: 6, height: 6, patternUnits: "userSpaceOnUse" });
    add("rect", { width: 4, height: 6, class: "against" }, undefined, stripes);

    const level = (concept) => (concepts.indexOf(concept) + 0.5) * row + 5;
    for (const concept of concepts) add("text", { x: width / 2, y: level(concept), "text-anchor": "middle" }, concept);
    sides.forEach((weights, side) => {
      const x = (fromEdge) => (side ? width - fromEdge : fromEdge);
      const anchor = { "text-anchor": side ? "start" : "end" };
      const own = concepts.filter((concept) => weights.has(concept));
      const thickness = (concept) => Math.max(1, Math.abs(weights.get(concept)) * scale);
      const total = own.reduce((sum, concept) => sum + thickness(concept), 0);
      const [start, end] = [x(node), x(width / 2 - label - 40)];
      let top = (height - total) / 2;
      add("rect", { x: start - (side ? 0 : 10), y: top, width: 10, height: total });
      add("text", { x: x(node - 16), y: height / 2, class: "name", ...anchor }, choices[side].value);
      if (weights.size > own.length) {
        add("text", { x: x(node - 16), y: height / 2 + 18, ...anchor }, `${weights.size - own.length} weaker not shown`);
      }
      for (const concept of own) {
        const [from, to, middle] = [top + thickness(concept) / 2, level(concept), (start + end) / 2];
        const weight = weights.get(concept);
        add("path", {
          d: `M${start},${from} C${middle},${from} ${middle},${to} ${end},${to}`,
          "stroke-width": thickness(concept),
          class: weight > 0 ? "for" : "against",
        });
        const figure = (weight > 0 ? "+" : "−") + Math.abs(weight).toFixed(2);
        add("text", { x: x(width / 2 - label - 18), y: to, "text-anchor": "middle", class: "weight" }, figure);
        top += thickness(concept);
      }
    });
  }

  card.addEventListener("change", draw);
  card.hidden = false;
  draw();
}

document.querySelectorAll(".controls").forEach(setUpFinder);
document.querySelectorAll("#flow").forEach(setUpFlow);
