// Renders the page. User input reaches the DOM only through `textContent`, so it is never parsed as HTML.

/** @import {Conversation, LoggedMessage, Message, Note} from "./store.js" */

/** The log follows new entries while it is scrolled up by less than this. */
const FOLLOW_THRESHOLD_PX = 40;

/** @type {(id: string) => HTMLInputElement} */
export const $ = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @type {(error?: string) => void} */
export function showJoinForm(error = "") {
  $("problem").textContent = error;
  $("chat").hidden = true;
  $("door").hidden = false;
}

/** @type {(room: string, conversation: Conversation) => void} */
export function showRoom(room, { log, draft }) {
  $("door").hidden = true;
  $("chat").hidden = false;
  $("title").textContent = `# ${room}`;
  $("log").replaceChildren(...log.map(renderEntry));
  scrollToEnd();
  $("text").value = draft;
  $("text").focus();
}

/** @type {(entry: LoggedMessage | Note, maxEntries: number) => void} */
export function appendEntry(entry, maxEntries) {
  if ($("lines").scrollTop > -FOLLOW_THRESHOLD_PX) scrollToEnd();
  $("log").append(renderEntry(entry));
  if ($("log").children.length > maxEntries) $("log").firstElementChild?.remove();
}

/** A message that was written under a name other than `name` gets buttons to send or discard it.
 * @type {(unsent: Message[], name: string, onSend: (message: Message) => void, onDiscard: (message: Message) => void) => void} */
export function showUnsent(unsent, name, onSend, onDiscard) {
  const lines = unsent.map((message) => {
    const line = createElement("div", "line mine");
    const status = message.name === name ? "Sending…" : `Not sent. Written as ${message.name}`;
    line.append(createElement("small", "", status), createElement("p", "", message.text));
    if (message.name !== name) {
      line.append(
        Object.assign(createElement("button", "send", `Send as ${name}`), { onclick: () => onSend(message) }),
        Object.assign(createElement("button", "discard", "Discard"), { onclick: () => onDiscard(message) }),
      );
    }
    return line;
  });
  $("unsent").replaceChildren(...lines);
}

/** @type {(members: Set<string>) => void} */
export function showMembers(members) {
  const names = [...members].sort((a, b) => a.localeCompare(b));
  $("people").replaceChildren(...names.map((name) => renderName("li", name)));
  $("count").textContent = members.size ? `${members.size} here` : "Offline";
}

/** @type {(id: "status" | "refusal", text: string) => void} */
export function showNotice(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

/** The scroll origin of `#lines` is its end: see chat.css.
 * @type {() => void} */
export function scrollToEnd() {
  $("lines").scrollTop = 0;
}

/** @type {(entry: LoggedMessage | Note) => HTMLElement} */
function renderEntry(entry) {
  if ("note" in entry) {
    const note = createElement("p", "note");
    note.append(createElement("bdi", "", entry.name), entry.note);
    return note;
  }
  const line = createElement("div", entry.isOwn ? "line mine" : "line");
  const time = new Date(entry.time).toLocaleTimeString([], { timeStyle: "short" });
  line.append(renderName("bdi", entry.name), createElement("time", "", time), createElement("p", "", entry.text));
  return line;
}

/** @type {(tag: string, name: string) => HTMLElement} */
function renderName(tag, name) {
  const label = createElement(tag, "name", name);
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 360, 0);
  label.style.setProperty("--hue", String(hue));
  return label;
}

/** @type {(tag: string, className: string, text?: string) => HTMLElement} */
function createElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}
