// Shows a login's terminal, or replays a recording, in xterm.js.
"use strict";
/* global Terminal */

// The longest pause of a replay, in seconds.
const LONGEST_PAUSE = 2;
const FONT = "ui-monospace, SFMono-Regular, Menlo, Consolas, monospace";
const PIECE_BYTES = 32768;

const frame = document.getElementById("screen");
const statusLine = document.getElementById("status");
const terminal = new Terminal({ fontFamily: FONT, fontSize: 14, scrollback: 10000 });
terminal.open(frame);

// Gives the terminal as many columns and rows as its frame has room for.
function fit() {
  const drawn = frame.querySelector(".xterm-screen").getBoundingClientRect();
  const scrollbar = 24;
  const cols = Math.floor((frame.clientWidth - scrollbar) / (drawn.width / terminal.cols));
  const rows = Math.floor((frame.clientHeight - 8) / (drawn.height / terminal.rows));
  if (cols >= 10 && rows >= 2 && Number.isFinite(cols + rows)) terminal.resize(cols, rows);
}

function logIn(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url);
  socket.binaryType = "arraybuffer";
  const send = (message) => socket.readyState === WebSocket.OPEN && socket.send(message);
  const sendSize = () => {
    fit();
    send(JSON.stringify({ cols: terminal.cols, rows: terminal.rows }));
  };
  const sendKeys = (keys) => {
    const bytes = new TextEncoder().encode(keys);
    for (let at = 0; at < bytes.length; at += PIECE_BYTES) send(bytes.subarray(at, at + PIECE_BYTES));
  };
  terminal.onData(sendKeys);
  // Leave Ctrl+V, with or without Shift, to the browser, which then pastes.
  terminal.attachCustomKeyEventHandler((event) => !(event.ctrlKey && event.key.toLowerCase() === "v"));
  socket.onopen = sendSize;
  window.addEventListener("resize", sendSize);
  socket.onmessage = ({ data }) => {
    if (typeof data !== "string") return terminal.write(new Uint8Array(data));
    statusLine.textContent = data;
    if (data === "connected") sendSize();
  };
  socket.onclose = ({ wasClean }) => {
    if (!wasClean) statusLine.textContent = "the connection to the controller is lost";
    document.getElementById("again").hidden = false;
  };
  terminal.focus();
}

async function replay(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`the controller answered ${response.status}`);
  const [header, ...events] = (await response.text()).trim().split("\n").map((line) => JSON.parse(line));
  const button = document.getElementById("play");
  const position = document.getElementById("position");
  position.max = events.length;
  let shown = 0;
  let timer = null;

  // The terminal draws later than it is written to, so a resize waits for its turn.
  const resize = (cols, rows) =>
    terminal.write("", () => terminal.resize(Math.min(cols, 500) || 80, Math.min(rows, 200) || 24));
  const showUpTo = (count) => {
    if (count < shown || shown === 0) {
      terminal.write("\x1bc");
      resize(header.width, header.height);
      shown = 0;
    }
    for (const [, kind, text] of events.slice(shown, count)) {
      if (kind === "o") terminal.write(text);
      else resize(...text.split("x").map(Number));
    }
    shown = count;
    position.value = count;
    const seconds = (event) => Math.round(event ? event[0] : 0);
    statusLine.textContent = `${seconds(events[count - 1])} s of ${seconds(events[events.length - 1])} s`;
  };
  const pause = () => {
    clearTimeout(timer);
    timer = null;
    button.textContent = "Play";
  };
  const play = () => {
    let count = shown === events.length ? 1 : shown + 1;
    while (count < events.length && events[count][0] - events[shown % events.length][0] < 0.02) count += 1;
    showUpTo(count);
    if (shown === events.length) return pause();
    button.textContent = "Pause";
    timer = setTimeout(play, 1000 * Math.min(events[shown][0] - events[shown - 1][0], LONGEST_PAUSE));
  };
  const goTo = (count) => {
    pause();
    showUpTo(count);
  };
  button.onclick = () => (timer === null ? play() : pause());
  position.oninput = () => goTo(Number(position.value));
  document.getElementById("to-end").onclick = () => goTo(events.length);
  play();
}

if (frame.dataset.socket) logIn(frame.dataset.socket);
else replay(frame.dataset.recording).catch((error) => (statusLine.textContent = `Cannot replay: ${error.message}`));
