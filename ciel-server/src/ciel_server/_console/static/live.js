// Keeps a page up to date. When the server reports a change, the page is fetched again, and its
// elements that are marked `data-live` are updated in place.

import { morph } from "./morph.js";
import { showTimes } from "./times.js";

const SHORTEST_PAUSE_MS = { turn: 300, runs: 2000, inbox: 1000, ready: 300 };
const LONGEST_PAUSE_MS = 60_000; // An expiry sends no event, and a hidden tab gets none.

const frame = document.getElementById("frame");
let source = null;
let timer = null;
let dueAt = Infinity;
let fetchedAt = -Infinity;
let isFetching = false;
let failures = 0;
let polls = 0;

/** Sends `updated` after each update, and the server's `turn` and `part` events. */
export const events = new EventTarget();

/** Fetch the page again, once `pause` has passed since the last time. */
export function refresh(pause = 0) {
  if (!frame || fetchedAt + pause >= dueAt) return;
  dueAt = fetchedAt + pause;
  if (!isFetching) schedule();
}

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(update, Math.max(0, dueAt - performance.now()));
}

async function update() {
  [isFetching, dueAt, fetchedAt] = [true, Infinity, performance.now()];
  try {
    const address = frame.dataset.address || location.href;
    const response = await fetch(address, { signal: AbortSignal.timeout(30_000) });
    if (!response.ok) throw new Error("The page was refused.", { cause: response.status });
    show(new DOMParser().parseFromString(await response.text(), "text/html"));
    failures = 0;
    report("");
    listen();
  } catch (error) {
    const isSignedOut = error.cause === 401;
    report(isSignedOut ? "You are signed out. Reload to sign in." : "Not up to date. Retrying…");
    dueAt = performance.now() + backOff(failures++);
  }
  planNextUpdate();
  isFetching = false;
  schedule();
}

function planNextUpdate() {
  polls = document.querySelector("[data-poll]") ? polls + 1 : 0;
  refresh(polls ? backOff(polls / 4) : LONGEST_PAUSE_MS);
}

function backOff(attempts) {
  return Math.min(500 * 2 ** attempts, LONGEST_PAUSE_MS / 4);
}

function show(page) {
  const focused = document.activeElement;
  const holders = [];
  for (let node = focused; node; node = node.parentElement) holders.push(node);

  showTimes(page);
  document.title = page.title;
  for (const element of document.querySelectorAll("[data-live]")) {
    const wanted = page.getElementById(element.id);
    if (wanted) morph(element, wanted);
  }
  // If the focused control is gone, the keyboard goes on from the nearest thing that held it.
  if (focused && !focused.isConnected) {
    holders.find((node) => node.isConnected && node.hasAttribute("tabindex"))?.focus();
  }
  events.dispatchEvent(new Event("updated"));
}

function report(problem) {
  document.getElementById("connection").textContent = problem;
}

function listen() {
  if (source || document.hidden) return;
  source = new EventSource(frame.dataset.events);
  for (const name of frame.dataset.follows.trim().split(" ")) {
    source.addEventListener(name, () => refresh(SHORTEST_PAUSE_MS[name]));
  }
  for (const name of ["turn", "part"]) {
    source.addEventListener(name, ({ data }) => {
      events.dispatchEvent(new CustomEvent(name, { detail: JSON.parse(data) }));
    });
  }
  // The next update that succeeds opens the stream again.
  source.onerror = () => {
    stopListening();
    refresh(3000);
  };
}

function stopListening() {
  source?.close();
  source = null;
}

if (frame) {
  // A browser has only six connections to a server, and each open stream holds one.
  const followVisibility = () => (document.hidden ? stopListening() : listen());
  document.addEventListener("visibilitychange", followVisibility);
  fetchedAt = performance.now();
  listen();
  planNextUpdate();
}
