// One job, in a panel. The address says which, so that a link to it can be passed on.

import { call } from "./api.js";
import { badge, byId, html, show, span } from "./dom.js";
import { fullTime } from "./format.js";

const dialog = byId("job");
let mayAct = false;
let confirming = false;
let notice = "";
let job;

const wanted = () => new URLSearchParams(location.hash.slice(1)).get("job");

export async function refreshJob(actions = mayAct) {
  mayAct = actions;
  const id = wanted();
  if (!id) return dialog.close();
  const answer = await call("job", { id }).catch((error) => error);
  if (id !== wanted()) return;
  const failed = answer instanceof Error;
  if (!failed || job?.id !== id) job = failed ? undefined : answer; // keep what was last seen
  if (job) job.gone = answer.status === 404;
  render(notice || (failed ? answer.message : ""));
  if (!dialog.open) dialog.showModal();
}

function render(message) {
  show(byId("job-title"), job?.function ?? "Job");
  show(byId("job-message"), message);
  byId("job-message").hidden = !message;
  show(byId("job-body"), job && describe());
}

function describe() {
  const facts = [
    ["Id", span("code", job.id)],
    ["Queue", job.queue],
    ["Key", job.key],
    ["Due", fullTime(job.run_at)],
    ["Failed", fullTime(job.failed_at)],
    ["Attempts", `${job.attempt} started, ${job.failures} failed`],
    ["Priority", job.priority],
    ["Serial", job.serial && "yes"],
    ["Limit", job.limit && describeLimit(job.limit)],
    ["Owner", job.owner && span("code", job.owner)],
  ].filter(([, value]) => value);
  const why = !job.gone && [badge(job.state), html("p", {}, job.reason.text), mayAct && button()];
  return [
    html("div", { class: "why" }, why),
    html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    job.error && html("h3", {}, "Error"),
    job.error && html("pre", { id: "traceback" }, job.error),
    html("h3", {}, "Arguments"),
    html("pre", { id: "arguments" }, job.arguments ?? "(corrupt)"),
  ];
}

function describeLimit({ name, concurrent, rate, per }) {
  const parts = [concurrent && `${concurrent} at once`, rate && `${rate} in any ${per} s`];
  return `${name} (${parts.filter(Boolean).join(", ")})`;
}

function button() {
  if (job.state === "failed") return html("button", { id: "retry", class: "primary" }, "Retry now");
  const label = confirming ? "Yes, cancel it" : "Cancel job";
  return html("button", { id: "cancel", class: confirming ? "danger" : "" }, label);
}

async function act(action) {
  confirming = action === "cancel" && !confirming; // it cannot be undone, so it takes two clicks
  if (confirming) {
    render("");
    return byId("cancel").focus();
  }
  notice = (await call(action, { id: job.id }, "POST").catch((error) => error)).message;
  await refreshJob();
  dispatchEvent(new Event("jobchanged"));
}

function close() {
  history.replaceState(null, "", location.pathname + location.search);
  dialog.close();
}

dialog.addEventListener("click", ({ target }) => {
  if (target === dialog || target.id === "close") close();
  else if (["retry", "cancel"].includes(target.id)) act(target.id);
});
dialog.addEventListener("cancel", close);
addEventListener("hashchange", () => {
  [confirming, notice] = [false, ""];
  refreshJob();
});
