"use strict";

// Search, filters and paging for the entries that share a parent with `controls`.
function setUpFinder(controls) {
  const search = controls.querySelector("input");
  const filters = [...controls.querySelectorAll("select")];
  const more = controls.querySelector("button");
  const plain = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ");
  const entries = [...controls.parentElement.querySelectorAll(".entry")].map((node) => ({
    node,
    // A rule's pictures may be of other classes, which is no reason to find it.
    text: plain([...node.children].map((part) => (part.matches(".three") ? "" : part.textContent)).join(" ")),
    title: plain(node.firstElementChild.textContent),
  }));
  let limit = Number(controls.dataset.page);

  function update() {
    const query = plain(search.value).trim();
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
  controls.parentElement.addEventListener("wanted", ({ target }) => {
    for (const control of [search, ...filters]) control.value = "";
    limit = Math.max(limit, entries.findIndex(({ node }) => node === target) + 1);
    update();
  });
  addEventListener("pageshow", update); // a browser may have put values back
  controls.hidden = false;
  update();
}

const cards = new Map([...document.querySelectorAll("[data-concept]")].map((card) => [card.dataset.concept, card.id]));

function conceptLink(concept, evidence) {
  const textContent = evidence === "unsupported" ? `${concept} (unsupported)` : concept;
  if (!cards.has(concept)) return textContent;
  return Object.assign(document.createElement("a"), { textContent, href: `#${cards.get(concept)}` });
}

// A link may lead to an entry that a search or a page's length hides.
function showTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target?.hidden) return;
  target.dispatchEvent(new Event("wanted", { bubbles: true }));
  target.scrollIntoView();
}

function enlarge(event) {
  const [picture, dialog] = [event.target.closest(".photo, .map"), document.querySelector("#enlarged")];
  if (dialog.open && (picture || event.target === dialog)) return dialog.close();
  if (!picture) return;
  const caption = document.createElement("p");
  caption.textContent = [picture.closest("figure")?.querySelector("figcaption")?.textContent, picture.title].filter(Boolean).join(" · ");
  dialog.firstElementChild.replaceChildren(picture.cloneNode(true), caption);
  dialog.showModal();
}

// Paper cannot unfold anything.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => unfolded.forEach((details) => (details.open = false)));

document.querySelectorAll(".controls").forEach(setUpFinder);
document.addEventListener("click", enlarge);
// The address does not change if the same link is followed twice.
document.addEventListener("click", (event) => event.target.closest("a") && setTimeout(showTarget));
for (const name of ["hashchange", "pageshow"]) addEventListener(name, showTarget);
