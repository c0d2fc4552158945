// Handlers for user input and server events.

import { Link } from "./link.js";
import { generateId, getConversation } from "./store.js";
import { $, appendEntry, scrollToEnd, showJoinForm, showMembers, showNotice, showRoom, showUnsent } from "./view.js";

/** @import {ServerEvent} from "./link.js" */
/** @import {LoggedMessage, Message, Note} from "./store.js" */

// index.html states these limits, and the server checks the first two again.
const MAX_NAME = 32;
const MAX_TEXT = 1000;
const MAX_UNSENT = 50;
const MAX_LOG_ENTRIES = 500;

/** @type {Link | undefined} */
let link;
/** @type {Set<string>} */
let members = new Set();
let room = "";
let name = "";

/** @type {() => void} */
function joinRoom() {
  name = $("name").value.trim().toWellFormed();
  const error = checkLength("name", name, MAX_NAME);
  if (error) return leaveRoom(error);
  if (!/^[A-Za-z0-9-]{1,32}$/.test($("room").value)) {
    return leaveRoom("A room is 1 to 32 letters (a to z), digits and hyphens.");
  }
  link?.close();
  room = $("room").value.toLowerCase();
  link = new Link(room, name, { onEvent: handleEvent, onDisconnect: handleDisconnect, onRefusal: leaveRoom });
  setMembers([]);
  showNotice("status", "Connecting…");
  if (!$("chat").hidden) openRoom();
}

/** @type {(error?: string) => void} */
function leaveRoom(error) {
  link?.close();
  link = undefined;
  showJoinForm(error);
}

/** @type {() => void} */
function handleDisconnect() {
  if ($("chat").hidden) return showJoinForm("The server does not answer. Trying again…");
  if (members.size) logEntry({ note: "Connection lost" });
  setMembers([]);
  showNotice("status", "Reconnecting… Your messages will be sent when the connection is back.");
}

/** @type {() => void} */
function openRoom() {
  if ($("chat").hidden) {
    // The form and the room get one history entry each, so that Back returns to the form.
    history.replaceState("form", "");
    history.pushState(null, "", `#${room}`);
  }
  showRoom(room, getConversation(room));
  updateUnsent();
  checkDraft();
}

/** @type {(event: ServerEvent) => void} */
function handleEvent(event) {
  if (event.kind === "welcome") {
    if ($("chat").hidden) openRoom();
    showNotice("status", "");
    setMembers(event.present);
    for (const message of event.history) receiveMessage(message);
    logEntry({ note: "You joined" });
    for (const message of getConversation(room).unsent) {
      if (message.name === name) link?.sendMessage(message);
    }
  } else if (event.kind === "said") {
    receiveMessage(event);
  } else {
    members[event.kind === "joined" ? "add" : "delete"](event.name);
    showMembers(members);
    logEntry({ name: event.name, note: ` ${event.kind}` });
  }
}

/** Logs `message` once, although the history and retransmissions can repeat it.
 * @type {(message: Message & {time: number}) => void} */
function receiveMessage(message) {
  const { receivedIds } = getConversation(room);
  const wasUnsent = removeUnsent(message);
  if (receivedIds.includes(message.id)) return;
  if (receivedIds.push(message.id) > MAX_LOG_ENTRIES) receivedIds.shift();
  logEntry({ ...message, isOwn: wasUnsent || message.name === name });
}

/** @type {() => void} */
function sendDraft() {
  const conversation = getConversation(room);
  if (!conversation.draft.trim() || !checkDraft()) return;
  if (conversation.unsent.length >= MAX_UNSENT) {
    return showNotice("refusal", `${MAX_UNSENT} messages are waiting already. Send this one after they have gone.`);
  }
  const message = { id: generateId(), name, text: conversation.draft.toWellFormed() };
  conversation.unsent.push(message);
  conversation.draft = "";
  $("text").value = "";
  sendMessage(message);
  scrollToEnd();
}

/** Sends an unsent `message` under the current name.
 * @type {(message: Message) => void} */
function sendMessage(message) {
  message.name = name;
  link?.sendMessage(message);
  updateUnsent();
}

/** Returns whether a message with this `id` was unsent.
 * @type {(message: Message) => boolean} */
function removeUnsent({ id }) {
  const { unsent } = getConversation(room);
  const index = unsent.findIndex((message) => message.id === id);
  if (index < 0) return false;
  unsent.splice(index, 1);
  updateUnsent();
  return true;
}

/** @type {() => void} */
function updateUnsent() {
  showUnsent(getConversation(room).unsent, name, sendMessage, removeUnsent);
}

/** @type {(entry: LoggedMessage | Note) => void} */
function logEntry(entry) {
  const { log } = getConversation(room);
  if (log.push(entry) > MAX_LOG_ENTRIES) log.shift();
  appendEntry(entry, MAX_LOG_ENTRIES);
}

/** @type {(names: string[]) => void} */
function setMembers(names) {
  members = new Set(names);
  showMembers(members);
}

/** @type {() => boolean} */
function checkDraft() {
  const error = checkLength("message", getConversation(room).draft, MAX_TEXT);
  showNotice("refusal", error);
  return !error;
}

/** Returns an error message if `text` has more than `limit` code points, or else "".
 * @type {(label: string, text: string, limit: number) => string} */
function checkLength(label, text, limit) {
  const { length } = [...text];
  return length > limit ? `This ${label} has ${length} characters. The limit is ${limit}.` : "";
}

/** @type {() => string} */
function getRoomFromUrl() {
  return location.hash.slice(1).toLowerCase() || "lobby";
}

addEventListener("submit", (event) => event.preventDefault());
$("door").onsubmit = joinRoom;
$("compose").onsubmit = sendDraft;
$("leave").onclick = () => leaveRoom();
$("text").oninput = () => {
  getConversation(room).draft = $("text").value;
  checkDraft();
};
onpopstate = () => {
  $("room").value = getRoomFromUrl();
  if (history.state === "form" || !location.hash) leaveRoom();
  else if (link && getRoomFromUrl() !== room) joinRoom();
};
$("room").value = getRoomFromUrl();
