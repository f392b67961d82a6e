// What every page has: local times, live updates, forms, the theme and the keys of a list.

import "./forms.js";
import { showTimes } from "./times.js";

showTimes(document);
document.querySelector(".item[aria-current]")?.scrollIntoView({ block: "nearest" });

document.getElementById("theme")?.addEventListener("click", () => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  // Whoever goes back to the system's theme follows the system again.
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("ciel-theme", root.dataset.theme);
});

// J and K only move the focus. No single key decides anything.
document.addEventListener("keydown", (event) => {
  const step = { j: 1, k: -1 }[event.key];
  const isTyping = event.target.matches("input, textarea, select");
  if (!step || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const items = [...document.querySelectorAll(".item, [data-item]")];
  const from = items.includes(event.target) ? event.target : items.find((item) => item.ariaCurrent);
  items[from ? items.indexOf(from) + step : 0]?.focus();
});
