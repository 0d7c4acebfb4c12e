// One job, in a panel. The address says which, so that a link to it can be passed on.

import { actionButton } from "./actions.js";
import { badge, byId, focusOn, html, jobLink, notify, show, span, table } from "./dom.js";
import { Feed } from "./feed.js";
import { describeLimit, fullTime, stageOf } from "./format.js";
import { closeJob, onViewChange, openJob, view } from "./view.js";

const dialog = byId("job");
const TEXTS = { error: "Error", result: "Result", progress: "Progress", arguments: "Arguments" };
const ENDINGS = {
  done: "It has succeeded.",
  cancelled: "It was cancelled.",
  expired: "It has expired: its next attempt could not start in time.",
};
const STEP_COLUMNS = [
  ["Step", "text", (step) => step.name],
  ["Kind", "muted", (step) => step.kind],
  ["Value", "text muted", (step) => (step.value === null ? null : JSON.stringify(step.value))],
];
const CHILD_COLUMNS = [
  ["Function", "text", (child) => jobLink(child, child.function)],
  ["State", "", (child) => badge(stageOf(child))],
];
let id;
let job;
let cancelledHere = false;

const feed = new Feed("job", {
  query: () => id && { id },
  onAnswer: render,
  onError(error) {
    if (error.status !== 404) return false;
    if (job) render({ ...job, gone: true });
    else show(byId("job-body"), html("p", {}, error.message));
    return true;
  },
  onTrouble: (text) => notify(byId("job-trouble"), text),
});

function render(latest) {
  job = latest;
  show(byId("job-title"), job.function);
  const texts = Object.entries(TEXTS).filter(([name]) => job[name]);
  show(
    byId("job-body"),
    html("div", { class: "why" }, standing()),
    html("dl", {}, facts().flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    texts.flatMap(([name, title]) => [html("h3", {}, title), html("pre", { id: name }, job[name])]),
    listing("Steps", STEP_COLUMNS, job.steps, job.more_steps),
    listing("Children", CHILD_COLUMNS, job.children, job.more_children),
    earlierErrors(),
  );
}

function listing(title, columns, rows, hasMore) {
  if (!rows?.length) return [];
  const more = hasMore && html("p", { class: "muted" }, "There are more than are shown.");
  return [html("h3", {}, title), table(columns, rows), more];
}

function earlierErrors() {
  const errors = job.errors.filter((error) => error.traceback !== job.error || error !== job.errors.at(-1));
  return errors.reverse().flatMap((error) => [
    html("h3", {}, `Attempt ${error.attempt} failed on ${error.node}, ${fullTime(error.failed_at)}`),
    html("pre", {}, error.traceback),
  ]);
}

function standing() {
  const say = (state, text, button) => [badge(state), html("p", { role: "status" }, text), button];
  if (job.finished_at) return say(job.state, ENDINGS[job.state]);
  if (job.gone && (job.cancelled || cancelledHere)) return say("cancelled", ENDINGS.cancelled);
  if (job.gone) {
    // A job that fails is kept. So one that has gone without a record did not fail again.
    const unless = job.expires_at ? "it expired or somebody else removed it" : "somebody else removed it";
    return say("ended", `It has succeeded, unless ${unless}. It keeps no record.`);
  }
  const button =
    job.state === "failed"
      ? actionButton("retry", { id }, "Retry now", { id: "retry", class: "primary" })
      : !job.cancelled && actionButton("cancel", { id }, "Cancel job", { id: "cancel" });
  return say(stageOf(job), job.reason.text, button);
}

function facts() {
  const { pod, limit } = job;
  return [
    ["Id", span("code", job.id)],
    ["Parent", job.parent && jobLink({ id: job.parent }, job.parent)],
    ["Queue", job.queue],
    ["Key", job.key],
    ["Schedule", job.recurring],
    ["Scheduled", fullTime(job.scheduled_at)],
    ["Due", fullTime(job.run_at)],
    ["Expires", fullTime(job.expires_at)],
    ["Started", fullTime(job.started_at)],
    ["Finished", fullTime(job.finished_at)],
    ["Failed", fullTime(job.failed_at)],
    ["Attempts", `${job.attempt} started${job.failures ? `, ${job.failures} failed` : ""}`],
    ["Priority", job.priority],
    ["Serial", job.serial && "yes"],
    ["Limit", limit && `${limit.name} (${describeLimit(limit)})`],
    ["Owner", job.owner_label ?? job.owner],
    ["Ended by", job.node_label],
    ["Pod", pod && [pod.name ?? "cannot be created", pod.phase, pod.reason].filter(Boolean).join(" · ")],
    ["Arguments", job.arguments === null && (job.finished_at ? "(not kept)" : "(corrupt)")],
  ].filter(([, value]) => value);
}

export function followJob() {
  const [last, wanted] = [id, view().get("job")];
  if (wanted === last) return;
  [id, job, cancelledHere] = [wanted, undefined, false];
  feed.restart();
  if (id) {
    show(byId("job-title"), "Job");
    show(byId("job-body"));
    notify(byId("job-message"), "");
    if (!dialog.open) dialog.showModal();
  } else if (dialog.open) {
    dialog.close();
    if (document.activeElement.closest("main") === null) focusOn(last, byId("jobs"));
  }
}

onViewChange(followJob);
addEventListener("acted", ({ detail }) => (cancelledHere ||= detail === "cancel"));
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-key]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  openJob(link.dataset.key);
});
dialog.addEventListener("click", ({ target, detail }) => {
  if (target.id === "close" || (target === dialog && detail === 1)) closeJob();
});
dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  closeJob();
});
