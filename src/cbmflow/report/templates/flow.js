
// The weights of two classes: one on each side, with their concepts between them. The text wraps, and the bands stretch.
function setUpFlow(card) {
  const rules = JSON.parse(card.querySelector("script").textContent);
  const choices = [...card.querySelectorAll("select")];
  const [svg, list] = [card.querySelector("svg"), card.querySelector("ol")];
  const [most, reach] = [12, 20];

  function band(side, from, to, thickness, kind) {
    const [start, middle, end] = [0, reach / 2, reach].map((x) => (side ? 100 - x : x));
    const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    const there = `M${start},${from} C${middle},${from} ${middle},${to} ${end},${to} v${thickness}`;
    const back = `C${middle},${to + thickness} ${middle},${from + thickness} ${start},${from + thickness}Z`;
    path.setAttribute("d", `${there} ${back}`);
    path.setAttribute("class", kind);
  }

  function row({ concept, evidence }, sides) {
    const [item, cells] = [document.createElement("li"), [0, 1, 2].map(() => document.createElement("span"))];
    sides.forEach((weights, side) => {
      const weight = weights.get(concept);
      if (weight) cells[2 * side].textContent = (weight > 0 ? "+" : "−") + Math.abs(weight).toFixed(2);
    });
    cells[1].append(conceptLink(concept, evidence));
    item.append(...cells);
    return item;
  }

  function draw() {
    const terms = choices.map((choice) => rules[choice.selectedIndex]);
    const sides = terms.map((own) => new Map(own.map(({ concept, weight }) => [concept, weight])));
    const strongest = (own) => [...own].sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight)).slice(0, most);
    const shown = [...new Map(terms.flatMap(strongest).map((term) => [term.concept, term])).values()];
    const place = ({ concept }) => Number(sides[1].has(concept)) - Number(sides[0].has(concept));
    shown.sort((a, b) => place(a) - place(b));
    const scale = 0.8 / Math.max(1e-9, ...terms.flat().map(({ weight }) => Math.abs(weight)));
    list.replaceChildren(...shown.map((term) => row(term, sides)));
    svg.replaceChildren();
    svg.setAttribute("viewBox", `0 0 100 ${Math.max(1, shown.length)}`);
    sides.forEach((weights, side) => {
      card.querySelectorAll(".name")[side].textContent = choices[side].value;
      const thickness = ({ concept }) => (weights.has(concept) ? Math.max(0.04, Math.abs(weights.get(concept)) * scale) : 0);
      let top = (shown.length - shown.reduce((sum, term) => sum + thickness(term), 0)) / 2;
      shown.forEach((term, level) => {
        if (!weights.has(term.concept)) return;
        band(side, top, level + 0.5 - thickness(term) / 2, thickness(term), weights.get(term.concept) > 0 ? "for" : "against");
        top += thickness(term);
      });
    });
    const unshown = new Set(terms.flat().map(({ concept }) => concept)).size - shown.length;
    card.querySelector("#unshown").textContent = unshown ? `${unshown} weaker concepts are not shown.` : "";
  }

  card.addEventListener("change", draw);
  addEventListener("pageshow", draw);
  card.hidden = false;
  draw();
}

document.querySelectorAll("#flow").forEach(setUpFlow);
