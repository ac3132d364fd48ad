"""Headless Chromium, and what every page must hold to in it."""

from contextlib import contextmanager

import needs
from playwright.sync_api import sync_playwright

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        program = needs.program("chromium", "chromium-browser")
        yield playwright.chromium.launch(executable_path=program, args=[f"--disable-{name}" for name in QUIET])


def cut_off(page):
    """The text of whatever reaches past the page or its own card."""
    return page.evaluate("""() => [...document.querySelectorAll("table, figure, li, h1, h2, h3, h4, p, select")]
        .filter((node) => {
            const edge = node.parentElement.closest(".card")?.getBoundingClientRect().right ?? innerWidth;
            const isPast = node.getBoundingClientRect().right > Math.min(edge, innerWidth) + 1;
            return isPast || (!node.matches("select") && node.scrollWidth > node.clientWidth + 1);
        })
        .map((node) => node.textContent.trim().slice(0, 60))""")


def smallest_text(page):
    """In points."""
    return page.evaluate("""() => 0.75 * Math.min(...[...document.querySelectorAll("p, td, th, li, figcaption, span")]
        .filter((node) => node.offsetWidth && node.textContent.trim())
        .map((node) => parseFloat(getComputedStyle(node).fontSize) * node.currentCSSZoom))""")
