// Refreshes the console's page every few seconds, keeps a note until it is stored, and makes the
// copy buttons work. The page shows all its content without this script too.
"use strict";

const EVERY_MS = 3000;
const TIMEOUT_MS = 8000;
// A second tap within this time is dropped, since another button may have moved under the finger.
const DOUBLE_TAP_MS = 700;
// The elements that a refresh leaves untouched, because they hold what the user has typed, a copy
// button's "Copied" message, or the failure of a form.
const READERS = "input, [data-copy], .failure";

// Gives the menu `old` the choices of `fresh`, and keeps what the user has chosen.
function updateMenu(old, fresh) {
  const values = (menu) => [...menu.options].map((option) => option.value);
  const chosen = old.selectedOptions[0];
  if (chosen && !values(fresh).includes(chosen.value)) fresh.append(chosen.cloneNode(true));
  if (JSON.stringify(values(old)) === JSON.stringify(values(fresh))) return;
  old.replaceChildren(...fresh.options);
  if (chosen) old.value = chosen.value;
}

// A form's `id` property is its field of that name, if it has one.
const idOf = (node) => node.getAttribute?.("id");

// Makes the DOM node `old` match `fresh`. Changes only what differs, so that the user's focus, text
// selection and scroll position are kept.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches(READERS)) return;
  if (old.matches("select")) return updateMenu(old, fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unused = [...old.childNodes].filter((node) => !node.matches?.(".failure"));
  const pairs = [...fresh.childNodes].map((node) => {
    const at = unused.findIndex((it) => it.nodeName === node.nodeName && idOf(it) === idOf(node));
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
  restoreNotes();
}

function parse(text) {
  return new DOMParser().parseFromString(text, "text/html");
}

// The banner lies over the page, so scrolling must leave room for it.
function makeRoomFor(banner) {
  const height = `${banner.offsetHeight + 8}px`;
  if (document.documentElement.style.scrollPaddingTop === height) return;
  document.documentElement.style.scrollPaddingTop = height;
  const focused = document.activeElement.getBoundingClientRect();
  const isCovered = focused.bottom > 0 && focused.top < banner.getBoundingClientRect().bottom;
  if (isCovered && document.activeElement !== document.body) document.activeElement.scrollIntoView();
}

async function refresh() {
  const lost = document.getElementById("lost");
  let advice = "Check your connection, and that the controller runs.";
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(location.pathname + location.search, { signal, redirect: "manual" });
    if (response.status < 500) advice = "Reload the page; you may have to sign in again.";
    const fresh = parse(await response.text());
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
  makeRoomFor(lost);
  setTimeout(refresh, EVERY_MS);
}

// A note is kept for this tab until it is stored, even while its field is off the page.
function restoreNotes() {
  for (const field of document.querySelectorAll("[data-draft]")) {
    if (!field.value) field.value = sessionStorage.getItem(field.dataset.draft) || "";
  }
}

// Sends a form with a note. If that fails, the page stays, with the note and the reason.
async function send(form) {
  form.querySelector(".failure")?.remove();
  let reason = "The controller did not answer, so this may or may not be stored. Try again.";
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    const answer = parse(await response.text());
    if (response.redirected && answer.body.dataset.time) {
      for (const field of form.querySelectorAll("[data-draft]")) {
        sessionStorage.removeItem(field.dataset.draft);
        field.value = "";
      }
      return location.assign(response.url);
    }
    reason = answer.getElementById("message").textContent;
  } catch (_) {
    // The answer is not the controller's.
  }
  const failure = Object.assign(document.createElement("p"), { className: "failure notice bad", textContent: reason });
  failure.setAttribute("role", "alert");
  form.append(failure);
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

document.addEventListener("input", ({ target }) => {
  // Whoever types means the next submit, however soon it comes.
  sessionStorage.removeItem("submitted");
  if (target.dataset.draft) sessionStorage.setItem(target.dataset.draft, target.value);
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  const isSecondTap = Math.abs(Date.now() - sessionStorage.getItem("submitted")) < DOUBLE_TAP_MS;
  if (isSecondTap || form.isSending) return event.preventDefault();
  sessionStorage.setItem("submitted", Date.now());
  if (!("keepsNote" in form.dataset)) return;
  event.preventDefault();
  form.isSending = true;
  await send(form);
  form.isSending = false;
});

// After Back, a browser fills a form in as it was left, and not as the list is filtered.
window.addEventListener("pageshow", () => document.querySelector("[role=search]")?.reset());

restoreNotes();
// A branch's page names its source, with which it stays on that branch if another takes the name.
if (document.body.dataset.live) history.replaceState(null, "", document.body.dataset.live + location.hash);
if ("live" in document.body.dataset) setTimeout(refresh, EVERY_MS);
