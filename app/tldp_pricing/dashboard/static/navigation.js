// Reports a failed confirmation in its dialog, and preserves the history and the market filter across navigation.

async function submitConfirmation(event) {
  const form = event.target;
  if (!form.matches("[popover]")) return;
  event.preventDefault();
  const options = { method: "POST", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  const response = await fetch(form.action, options).catch(() => null);
  if (response?.redirected) location.assign(response.url);
  else if (response?.status < 500) form.submit(); // The server's page states why the request was refused.
  else form.querySelector("[role=alert]").hidden = false;
}

document.addEventListener("submit", submitConfirmation);

// Replacing the history entry of a POST response lets Back and Reload work without a resubmission.
const nextUrlInput = document.querySelector("[name=next_url]");
if (nextUrlInput) history.replaceState(null, "", nextUrlInput.value);

if (location.pathname === "/") addEventListener("pagehide", () => sessionStorage.setItem("marketQuery", location.search));
document.addEventListener("click", ({ target }) => {
  if (target.matches(".back-link")) target.search = sessionStorage.getItem("marketQuery") ?? "";
});
