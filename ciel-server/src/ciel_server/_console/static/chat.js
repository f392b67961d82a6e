// The chat: sending a message with its files, and showing an answer while it is written.

import { complain, post } from "./forms.js";
import { events, refresh } from "./live.js";
import { morph } from "./morph.js";

const byId = (id) => document.getElementById(id);
const [form, message, picker, transcript] = ["compose", "message", "picker", "transcript"].map(
  byId,
);
const WAIT = "Wait for the answer, or stop it first.";
let files = [];

// Sending

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const [text, sent] = [message.value, files];
  if (!text.trim() && !sent.length) return;
  if (byId("stop")) return complain(form, WAIT);
  if ([...text].length > form.dataset.longest) {
    const longest = Number(form.dataset.longest).toLocaleString("en");
    return complain(form, `A message can have ${longest} characters. Attach more as a file.`);
  }
  const body = Promise.all(sent.map(encode)).then((attachments) => ({ text, attachments }));
  if (!(await post(form, form.action, body))) return;
  // What was typed or attached in the meantime stays.
  if (message.value.startsWith(text)) message.value = message.value.slice(text.length);
  showFiles(files.filter((file) => !sent.includes(file)));
  history.replaceState(null, "", byId("frame").dataset.address);
  isAtEnd = true;
  message.focus();
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

if (!CSS.supports("field-sizing", "content")) {
  const fit = () => (message.rows = message.value.split("\n").length);
  message.addEventListener("input", fit);
  events.addEventListener("updated", fit);
}

form.addEventListener("click", ({ target }) => {
  const stop = target.closest("#stop");
  if (stop) post(form, stop.dataset.url, {}).then(() => message.focus());
});

// Attachments

function encode(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const mime_type = file.type || "application/octet-stream";
    reader.onload = () => resolve({ mime_type, data: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function attach(added) {
  const all = [...files, ...added];
  const { mostFiles, mostBytes, mostSize } = form.dataset;
  if (all.length > mostFiles) return complain(form, `A message can have ${mostFiles} files.`);
  if (all.reduce((sum, file) => sum + file.size, 0) > mostBytes) {
    return complain(form, `The files of a message can have ${mostSize} together.`);
  }
  complain(form, "");
  showFiles(all);
}

function showFiles(chosen) {
  files = chosen;
  const chips = files.map((file) => {
    const chip = byId("file").content.cloneNode(true);
    chip.querySelector("span").textContent = file.name;
    const button = chip.querySelector("button");
    button.ariaLabel = `Remove ${file.name}`;
    button.onclick = () => {
      showFiles(files.filter((other) => other !== file));
      message.focus();
    };
    return chip;
  });
  byId("files").replaceChildren(...chips);
}

function takeFiles(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attach(transfer.files);
}

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach(picker.files);
  picker.value = "";
});
message.addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
document.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
document.addEventListener("dragover", (event) => event.preventDefault());

// Streaming. Text goes straight into its element, and any other change fetches the page again.

const streamed = new Map(); // The newest text of each part, which a fetched page may lag behind.

function showPart(id, part) {
  const element = byId(id);
  if (element?.dataset.type !== part.type) return false;
  if (part.type === "reasoning") element.textContent = part.text;
  else morph(element, new DOMParser().parseFromString(part.html, "text/html").body);
  return true;
}

events.addEventListener("part", ({ detail: { run_id, index, part } }) => {
  const id = `part-${run_id}-${index}`;
  if (part.type !== "call") streamed.set(id, part);
  if (!showPart(id, part)) refresh(300);
});
events.addEventListener("turn", () => streamed.clear());
events.addEventListener("updated", () => {
  if (byId("stop")) return streamed.forEach((part, id) => showPart(id, part));
  streamed.clear();
  if (form.querySelector("[role=alert]").textContent === WAIT) complain(form, "");
});

// The transcript follows its end, unless the reader has scrolled up.

let isAtEnd = true;
let lastTop = 0;
transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  isAtEnd = scrollHeight - scrollTop - clientHeight < 40 || (isAtEnd && scrollTop >= lastTop);
  lastTop = scrollTop;
});
const follower = new ResizeObserver(() => {
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
});
follower.observe(byId("messages"));
follower.observe(transcript);
