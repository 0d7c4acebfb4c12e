// The list of jobs: filters, search, paging, and changing all that match.

import { actionButton, mayAct } from "./actions.js";
import { badge, byId, html, jobLink, notify, show, span, table } from "./dom.js";
import { Feed } from "./feed.js";
import { relativeTime, stageOf } from "./format.js";
import { changeView, onViewChange, view } from "./view.js";

const TYPING_PAUSE = 250;
const FILTERS = ["state", "queue", "key", "function", "text"];
const BY_DUE_TIME = ["Due", "run_at", "in due order"];
const ORDERS = {
  failed: ["Failed", "failed_at", "latest failure first"],
  finished: ["Finished", "finished_at", "latest first"],
};

const form = byId("filters");
const list = byId("jobs");
let asked;
let next = null;
let typing;

const filters = () => Object.fromEntries(FILTERS.map((name) => [name, view().get(name) ?? ""]));
/** The cursor of each page after the first, up to this one. */
const cursors = () => view().getAll("after");
const query = () => ({ ...filters(), text: filters().text.trim(), after: cursors().at(-1) });

const feed = new Feed("jobs", {
  query: () => asked && query(),
  onAnswer: showPage,
  onTrouble: (text) => notify(byId("jobs-trouble"), text),
  // Rows must not move from under a click.
  paused: () =>
    matchMedia("(hover: hover)").matches && list.querySelector("tbody:hover")
      ? "Paused under the pointer."
      : undefined,
});

function showPage(page) {
  const { state } = filters();
  const [heading, time, order] = ORDERS[state] ?? BY_DUE_TIME;
  const note = (job) => job.error ?? job.preview;
  const columns = [
    ["Function", "text", (j) => [jobLink(j, j.function), note(j) && span("line muted", note(j))]],
    ["State", "", (j) => badge(stageOf(j))],
    ["Queue", "text muted", (j) => j.queue],
    ["Key", "text muted", (j) => j.key],
    ["Attempts", "number", (j) => j.attempt],
    [heading, "number", (j) => j[time] && relativeTime(j[time])],
  ];
  const hint = state === "finished" ? "Only a job with `keep` leaves a record." : "";
  next = page.next;
  show(list, table(columns, page.jobs, next ? "No match so far." : `No job matches. ${hint}`));
  show(byId("jobs-note"), `Page ${cursors().length + 1}, ${order}`);
  show(byId("next"), page.cut_short ? "Keep searching" : "Next");
  showButtons();
}

/** They are not `disabled`, which would drop the focus. */
function showButtons() {
  byId("next").ariaDisabled = !next;
  byId("previous").ariaDisabled = !cursors().length;
  show(byId("all"), mayAct() && changeAll(filters()));
}

/** Offered only where the list shows the very jobs that would change. */
function changeAll({ text, ...chosen }) {
  const action = { "": "Cancel", failed: "Retry" }[chosen.state];
  if (!action) return undefined;
  if (text || !(chosen.queue || chosen.key || chosen.function)) {
    return span("muted", `To ${action.toLowerCase()} many, filter by queue, key or function alone.`);
  }
  return actionButton(`${action.toLowerCase()}-all`, chosen, `${action} all that match…`);
}

export function offerQueues(queues) {
  const chosen = filters().queue;
  const names = new Set([...queues, chosen].filter(Boolean));
  const options = [...names].map((name) => html("option", { value: name }, name));
  show(form.queue, html("option", { value: "" }, "All queues"), options);
  form.queue.value = chosen;
}

export function followJobs() {
  const wanted = JSON.stringify([filters(), cursors()]);
  if (wanted === asked) return;
  [asked, next] = [wanted, null];
  offerQueues([...form.queue.options].map(({ value }) => value));
  for (const [name, value] of Object.entries(filters())) {
    if (form.elements[name].value !== value) form.elements[name].value = value;
  }
  show(byId("jobs-note"), "Searching…");
  showButtons();
  feed.restart();
}

/** Typing makes one step in the browser's history, not one for each letter. */
function applyFilters(typed) {
  clearTimeout(typing);
  const step = { replace: typed && history.state === "typed", state: typed ? "typed" : null };
  changeView({ ...Object.fromEntries(new FormData(form)), after: [] }, step);
}

onViewChange(followJobs);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  if (target.type === "search") typing = setTimeout(applyFilters, TYPING_PAUSE, true);
  else applyFilters(false);
});
byId("next").addEventListener("click", () => next && changeView({ after: [...cursors(), next] }));
byId("previous").addEventListener("click", () => changeView({ after: cursors().slice(0, -1) }));
list.addEventListener("click", (event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed) {
    event.target.closest("tr")?.querySelector("a")?.click();
  }
});
byId("stages").addEventListener("click", (event) => {
  const tile = event.target.closest("button");
  if (!tile) return;
  const cleared = Object.fromEntries(FILTERS.map((name) => [name, ""]));
  changeView({ ...cleared, state: tile.dataset.key, after: [] });
  byId("jobs-card").scrollIntoView();
  list.focus({ preventScroll: true });
});
