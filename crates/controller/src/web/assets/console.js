// Refreshes the console's page every few seconds, and makes the copy buttons work. The page shows
// all its content without this script too.
"use strict";

const EVERY_MS = 3000;
const TIMEOUT_MS = 8000;
// The elements that a refresh leaves untouched, because they hold what the user has typed or
// chosen, or a copy button's "Copied" message.
const READERS = "input, select, [data-copy]";

// Makes the DOM node `old` match `fresh`. Changes only what differs, so that the user's focus, text
// selection and scroll position are kept.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches(READERS)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unused = [...old.childNodes];
  const pairs = [...fresh.childNodes].map((node) => {
    const at = unused.findIndex((it) => it.nodeName === node.nodeName && it.id === node.id);
    return [at < 0 ? null : unused.splice(at, 1)[0], node];
  });
  unused.forEach((node) => node.remove());
  pairs.forEach(([kept, node], at) => {
    const wanted = kept || node;
    if (old.childNodes[at] !== wanted) old.insertBefore(wanted, old.childNodes[at] || null);
    if (kept) update(kept, node);
  });
}

function show(fresh) {
  const focused = document.activeElement;
  const inView = (it) => it.getBoundingClientRect().top >= 0;
  const anchor = window.scrollY > 0 && [...document.querySelectorAll("main [id]")].find(inView);
  const top = anchor && anchor.getBoundingClientRect().top;
  update(document.querySelector("main"), fresh.querySelector("main"));
  if (anchor && anchor.isConnected) window.scrollBy(0, anchor.getBoundingClientRect().top - top);
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  document.title = fresh.title;
  document.body.dataset.time = fresh.body.dataset.time;
}

async function refresh() {
  const lost = document.getElementById("lost");
  let advice = "Check your connection, and that the controller runs.";
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(location.pathname + location.search, { signal, redirect: "manual" });
    if (response.status < 500) advice = "Reload the page; you may have to sign in again.";
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!fresh.body.dataset.time) throw new Error("the answer is not the controller's");
    show(fresh);
    lost.hidden = true;
  } catch (_) {
    const time = document.body.dataset.time.replace("T", " ").replace("Z", " UTC");
    const text = `Lost the controller, and still trying. This page is as of ${time}. ${advice}`;
    if (lost.textContent !== text) lost.textContent = text;
    lost.hidden = false;
    document.title = "No connection · vsup";
  }
  setTimeout(refresh, EVERY_MS);
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch (_) {
    // Browsers offer no clipboard API to a page without HTTPS, so select the text and try the older
    // copy command.
    getSelection().selectAllChildren(source);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  document.getElementById("said").textContent = button.textContent;
  setTimeout(() => (button.textContent = "Copy"), 3000);
}

document.addEventListener("click", (event) => {
  if (event.target.matches("[data-copy]")) copy(event.target);
});

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("q");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

if ("live" in document.body.dataset) setTimeout(refresh, EVERY_MS);
