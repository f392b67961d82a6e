// Posts forms as JSON, and opens and closes the panels of a decision.

import { refresh } from "./live.js";

/** Post `body`, which may be a promise. Return whether that worked, or else show why not. */
export async function post(form, url, body) {
  if (form.ariaBusy) return false;
  form.ariaBusy = "true";
  complain(form, "");
  try {
    const response = await fetch(url, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(await body),
    });
    if (!response.ok) {
      const { error } = await response.json().catch(() => ({}));
      complain(form, error?.message ?? `The server answered ${response.status}.`, error?.field);
    }
    return response.ok;
  } catch (error) {
    const isFile = error instanceof DOMException;
    complain(form, isFile ? "A file cannot be read." : "The server did not answer. Try again.");
    return false;
  } finally {
    form.ariaBusy = null;
    refresh();
  }
}

/** Show a problem in a form, and lead to the field that has it. */
export function complain(form, message, fieldName) {
  const alert = form.querySelector("[role=alert]") ?? document.getElementById("connection");
  alert.textContent = message;
  for (const field of form.elements) {
    field.ariaInvalid = field.name === fieldName ? "true" : null;
    if (field.ariaInvalid) field.focus();
  }
}

// What a field held when its panel opened. Only changes are sent, since a browser alters some
// text, such as line ends, merely by showing it.
const original = new WeakMap();

function valuesOf(form) {
  const values = [...form.elements]
    .filter((field) => field.name && (field.type !== "radio" || field.checked))
    .filter((field) => !("onlyChanges" in form.dataset) || field.value !== original.get(field))
    .map((field) => [field.name, field.value]);
  return Object.fromEntries(values);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.method !== "post") return;
  event.preventDefault();
  if (!(await post(form, form.action, valuesOf(form)))) return;
  if (form.dataset.then) location.assign(form.dataset.then);
  else if ("then" in form.dataset) location.replace(location.href.split("#")[0]);
});

// While a panel is open, the buttons are hidden, so that nobody edits a call and then approves
// it unedited by mistake.
function setPanel(panel, isOpen) {
  const opener = document.querySelector(`[aria-controls="${CSS.escape(panel.id)}"]`);
  opener.ariaExpanded = isOpen;
  opener.form.hidden = isOpen;
  panel.hidden = !isOpen;
  complain(panel, "");
  for (const field of panel.elements) original.set(field, field.value);
  (isOpen ? panel.elements[0] : opener).focus();
  if (isOpen) panel.scrollIntoView({ block: "nearest" });
}

// The chat links to a request's edit form. No element has the id in that link, because the
// browser would then take the focus away again.
const linked = location.hash === "#edit" && document.getElementById("decide-edit");
if (linked) setPanel(linked, true);
else document.querySelector("#opened h1")?.focus({ preventScroll: true });

document.addEventListener("click", ({ target }) => {
  const opener = target.closest("[aria-controls]");
  if (opener) setPanel(document.getElementById(opener.getAttribute("aria-controls")), true);
});

document.addEventListener("reset", ({ target }) => setPanel(target, false));

document.addEventListener("keydown", (event) => {
  const panel = event.target.closest("form.panel");
  if (panel && event.key === "Escape") panel.reset();
  if (panel && event.key === "Enter" && (event.ctrlKey || event.metaKey)) panel.requestSubmit();
});
