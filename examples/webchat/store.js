// The state of this tab, saved in `sessionStorage` so that it persists across a reload.

/**
 * @typedef {{id: string, name: string, text: string}} Message
 * @typedef {Message & {time: number, isOwn: boolean}} LoggedMessage
 * @typedef {{note: string, name?: string}} Note
 * @typedef {{log: (LoggedMessage | Note)[], receivedIds: string[], unsent: Message[], draft: string}} Conversation
 */

/** @type {() => string} */
export const generateId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

const saved = loadState();
const conversations = new Map(saved?.conversations);

/** `key` lets this tab reclaim its name from a connection that the server has not yet timed out. */
export const session = { key: saved?.key ?? generateId() };

/** @type {(room: string) => Conversation} */
export function getConversation(room) {
  const conversation = conversations.get(room) ?? { log: [], receivedIds: [], unsent: [], draft: "" };
  conversations.set(room, conversation);
  return conversation;
}

/** @type {() => {key: string, conversations: [string, Conversation][]} | null} */
function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem("webchat") ?? "null");
  } catch {
    return null; // Storage is disabled.
  }
}

/** @type {() => void} */
function saveState() {
  try {
    sessionStorage.setItem("webchat", JSON.stringify({ ...session, conversations: [...conversations] }));
  } catch {
    // The quota is exceeded. Drop the logs, and keep the drafts and unsent messages.
    const reduced = [...conversations].map(([room, it]) => [room, { ...it, log: [], receivedIds: [] }]);
    sessionStorage.setItem("webchat", JSON.stringify({ ...session, conversations: reduced }));
  }
}

// A browser may discard a hidden tab with no further event.
document.addEventListener("visibilitychange", saveState);
addEventListener("pagehide", saveState);
