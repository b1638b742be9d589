// Refetches the page periodically and patches the DOM. Elements with data-preserve hold user input and are skipped.
"use strict";

const REFRESH_INTERVAL_MS = 2500;
const INPUT_DEBOUNCE_MS = 200;
const REQUEST_TIMEOUT_MS = 10_000;
const MAIN_SELECTOR = "main[data-refresh]";
const mainElement = document.querySelector(MAIN_SELECTOR);
const isPeriodic = mainElement?.dataset.refresh === "periodic";
const getQueryForm = () => document.getElementById("query-form");
let timerId;
let abortController;

// A block that contains the focus or a text selection is not patched, so that neither moves to another row.
function isInUse(node) {
  if (!node.matches?.("tbody, .notices, dl, p, h1, h2")) return false;
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(node, true));
}

function patchNode(current, updated) {
  if (current.isEqualNode(updated) || isInUse(current)) return;
  if (current.nodeName !== updated.nodeName || current.nodeType !== Node.ELEMENT_NODE) return current.replaceWith(updated);
  // The value of data-preserve changes when a config reload changes the control's fields.
  if (current.dataset.preserve !== updated.dataset.preserve) return current.replaceWith(updated);
  if ("preserve" in current.dataset) return;
  for (const name of current.getAttributeNames()) {
    // The user sets the open attribute of a details element.
    if (name !== "open" && !updated.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of updated.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  const currentChildren = [...current.childNodes];
  const updatedChildren = [...updated.childNodes];
  updatedChildren.forEach((child, index) =>
    currentChildren[index] ? patchNode(currentChildren[index], child) : current.append(child),
  );
  currentChildren.slice(updatedChildren.length).forEach((child) => child.remove());
}

function buildPageUrl() {
  const url = new URL(location);
  for (const [name, value] of new FormData(getQueryForm() ?? undefined)) url.searchParams.set(name, value);
  return url;
}

function scheduleRefresh(delayMs) {
  clearTimeout(timerId);
  abortController?.abort();
  timerId = setTimeout(refreshPage, delayMs);
}

async function refreshPage() {
  if (document.hidden) return;
  const { signal } = (abortController = new AbortController());
  let updatedMain;
  try {
    const response = await fetch(buildPageUrl(), {
      signal: AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]),
    });
    if ([401, 404].includes(response.status) && !document.querySelector(":popover-open")) return location.reload();
    updatedMain = new DOMParser().parseFromString(await response.text(), "text/html").querySelector(MAIN_SELECTOR);
  } catch {
    if (signal.aborted) return;
  }
  document.body.classList.toggle("stale", !updatedMain);
  if (updatedMain) patchNode(mainElement, updatedMain);
  if (isPeriodic || !updatedMain) scheduleRefresh(REFRESH_INTERVAL_MS);
}

function handleFormEvent(event) {
  if ((event.target.form ?? event.target) !== getQueryForm() || event.submitter?.hasAttribute("formaction")) return;
  event.preventDefault();
  const url = buildPageUrl();
  url.searchParams.delete("page");
  url.searchParams.delete("before");
  history.replaceState(null, "", url);
  scheduleRefresh(INPUT_DEBOUNCE_MS);
}

if (mainElement) {
  document.addEventListener("input", handleFormEvent);
  document.addEventListener("submit", handleFormEvent);
  document.addEventListener("visibilitychange", () => scheduleRefresh(0));
  if (isPeriodic) scheduleRefresh(REFRESH_INTERVAL_MS);
}
