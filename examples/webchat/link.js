// A connection to a room that reconnects when its WebSocket fails.

import { generateId, session } from "./store.js";

/** @import {Message} from "./store.js" */

// A browser hides the protocol's pings from the page, so the page sends its own.
const PING_INTERVAL_MS = 3000;
const RESPONSE_TIMEOUT_MS = 5000;
const FIRST_RETRY_MS = 500;
const MAX_RETRY_MS = 5000;

/** The close code after which a retry would fail too. */
const REFUSED = 4000;
/** The close code for a connection whose name and key another connection has used. */
const REPLACED = 4001;

/**
 * @typedef {{kind: "welcome", present: string[], history: (Message & {time: number})[]}
 *   | {kind: "joined" | "left", name: string} | {kind: "said", time: number} & Message} ServerEvent
 * @typedef {{onEvent(event: ServerEvent): void, onDisconnect(): void, onRefusal(reason: string): void}} Listener
 */

export class Link {
  /** @type {WebSocket | undefined} */
  #socket;
  /** The one pending timer: the next ping, the response timeout or the next retry. */
  #timer = 0;
  #retryMs = FIRST_RETRY_MS;
  #welcomed = false;

  /** @param {string} room @param {string} name @param {Listener} listener */
  constructor(room, name, listener) {
    this.room = room;
    this.name = name;
    this.listener = listener;
    this.#connect();
  }

  /** Does nothing while disconnected. The server acknowledges a message by echoing it.
   * @param {Message} message */
  sendMessage({ id, text }) {
    if (this.#welcomed) this.#send({ kind: "say", id, text });
  }

  close() {
    clearTimeout(this.#timer);
    this.#welcomed = false;
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(1000);
  }

  #connect() {
    const socket = new WebSocket(`${location.origin.replace("http", "ws")}/rooms/${this.room}`);
    this.#socket = socket;
    this.#setTimer(RESPONSE_TIMEOUT_MS, () => this.#retry());
    socket.onopen = () => this.#send({ kind: "join", name: this.name, key: session.key });
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      this.#welcomed = true;
      this.#retryMs = FIRST_RETRY_MS;
      this.#setTimer(PING_INTERVAL_MS, () => this.#ping());
      if (event.kind !== "pong") this.listener.onEvent(event);
    };
    socket.onclose = ({ code, reason }) => {
      // A duplicated tab has a copy of the key. With one key, the two would replace each other forever.
      if (code === REPLACED) session.key = generateId();
      if (code !== REFUSED) return this.#retry();
      this.close();
      this.listener.onRefusal(reason);
    };
  }

  #ping() {
    this.#send({ kind: "ping" });
    this.#setTimer(RESPONSE_TIMEOUT_MS, () => this.#retry());
  }

  #retry() {
    this.close();
    // The jitter spreads the reconnections after a server restart.
    this.#setTimer(this.#retryMs * (1 - Math.random() / 2), () => this.#connect());
    this.#retryMs = Math.min(2 * this.#retryMs, MAX_RETRY_MS);
    this.listener.onDisconnect();
  }

  /** @param {object} request */
  #send(request) {
    this.#socket?.send(JSON.stringify(request));
  }

  /** @param {number} ms @param {() => void} callback */
  #setTimer(ms, callback) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(callback, ms);
  }
}
