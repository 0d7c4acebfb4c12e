// Buttons that change something, and the confirmation that some of them need.

import { call } from "./api.js";
import { byId, html, notify, show } from "./dom.js";
import { refreshAll } from "./feed.js";
import { counted } from "./format.js";

const SHOWN_FOR = 8000;
const QUESTIONS = {
  cancel: () => ({
    text: "Cancel this job? If it waits, it is removed for good. If it runs, it is told to stop.",
    yes: "Cancel the job",
  }),
  "retry-all": (query) => askAboutAll(query, "Retry", "failed job", "They are all due at once."),
  "cancel-all": (query) =>
    askAboutAll(query, "Cancel", "job", "Waiting jobs are removed for good, and running ones are told to stop."),
};

const dialog = byId("confirm");
const underWay = new Set();
let allowed = false;
let fading;

export const allowActions = (value) => (allowed = value);
export const mayAct = () => allowed;

/** Buttons with the same `key` take each other's place, and so keep the focus. */
export function actionButton(action, query, label, { key = action, ...attributes } = {}) {
  const data = { "data-action": action, "data-query": JSON.stringify(query), "data-key": key };
  return allowed ? html("button", { ...data, ...attributes }, label) : undefined;
}

async function askAboutAll(query, verb, noun, effect) {
  const { count } = await call("count", query);
  if (!count) throw new Error(`No ${noun} matches.`);
  const filters = ["queue", "key", "function"].filter((name) => query[name]);
  const which = filters.map((name) => `the ${name} ${query[name]}`).join(" and ");
  const yes = `${verb} ${counted(count, noun)}`;
  return { text: `${yes} with ${which}? ${effect}`, yes };
}

function confirmed({ text, yes }) {
  show(byId("question"), text);
  show(byId("yes"), yes);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

function say(text, { lasting = false } = {}) {
  clearTimeout(fading);
  notify(byId("message"), text);
  if (!lasting) fading = setTimeout(notify, SHOWN_FOR, byId("message"), "");
}

async function act(action, query) {
  const report = query.id ? (text) => notify(byId("job-message"), text) : say;
  try {
    if (QUESTIONS[action] && !(await confirmed(await QUESTIONS[action](query)))) return;
    report("Working…", { lasting: true });
    const { message } = await call(action, query, "POST");
    report(query.id ? "" : message); // an open job shows for itself what became of it
    dispatchEvent(new CustomEvent("acted", { detail: action }));
  } catch (error) {
    report(error.message);
  }
  refreshAll();
}

// The second click of a double click does not repeat an action, confirm it, or move the focus.
document.addEventListener("click", async ({ target, detail }) => {
  const { action, query } = target.closest("[data-action]")?.dataset ?? {};
  if (!action || detail > 1 || underWay.has(action + query)) return;
  underWay.add(action + query);
  await act(action, JSON.parse(query));
  underWay.delete(action + query);
});
dialog.addEventListener("mousedown", (event) => event.detail > 1 && event.preventDefault());
dialog.addEventListener("click", ({ target, detail }) => {
  if (detail <= 1 && target.matches("button")) dialog.close(target.id);
});
