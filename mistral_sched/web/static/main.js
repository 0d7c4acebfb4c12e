// Polls the server while the page is in view.

import { call, hasToken, setToken } from "./api.js";
import { byId, show } from "./dom.js";
import { clockTime, setStoreTime } from "./format.js";
import { refreshJob } from "./job.js";
import { refreshJobs } from "./jobs.js";
import { showOverview } from "./overview.js";

const PERIOD = 2000;
const SAMPLES = 1000;
const main = document.querySelector("main");
let samples = [];
let timer;

async function refresh(force = false) {
  clearTimeout(timer);
  try {
    await update(force);
  } catch (error) {
    if (error.status === 401) return askForToken();
    showOutage(error);
  }
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(refresh, PERIOD);
}

async function update(force) {
  const since = () => samples.at(-1)?.at ?? 0;
  const { overview, history, now, actions } = await call("activity", { since: since() });
  setStoreTime(now);
  samples = [...samples, ...history.filter(({ at }) => at > since())].slice(-SAMPLES);
  main.hidden = false;
  main.className = "";
  byId("login").hidden = byId("outage").hidden = true;
  const problems = overview.problems.length;
  if (problems) setPulse(`${problems} ${problems === 1 ? "problem" : "problems"}`, "warn");
  else setPulse("No problems", "good");
  show(byId("mode"), actions ? "" : "read-only");
  showOverview(overview, samples);
  await Promise.all([refreshJobs(overview, force), refreshJob(actions)]);
}

function setPulse(text, tone) {
  show(byId("pulse"), text);
  byId("pulse").className = `badge ${tone}`;
  document.title = `${text} · mistral_sched`;
}

function showOutage(error) {
  setPulse("Not updating", "bad");
  const age = samples.length ? ` (showing ${clockTime(samples.at(-1).at)})` : "";
  show(byId("outage"), error.message + age);
  byId("outage").hidden = false;
  main.className = "stale";
}

function askForToken() {
  setPulse("Locked", "");
  main.hidden = byId("outage").hidden = true;
  byId("login").hidden = false;
  show(byId("login-error"), hasToken() && "That token is wrong.");
  byId("token").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  event.target.reset();
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("jobchanged", () => refresh(true));
refresh();
