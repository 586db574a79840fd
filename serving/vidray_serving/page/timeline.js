// The video player, and the relevance curve that also acts as a seek slider.

import { getFileUrl, getFrameUrl } from "./api.js";
import { getElement, formatTime } from "./dom.js";

const WIDTH = 1000;
const HEIGHT = 100;
const player = getElement("player");
const timeline = getElement("timeline");

let video = null;
// A clip that was trimmed from a longer file has that file's timestamps, so it may start above 0.
let startSeconds = 0;
let currentSeconds = 0;

const getDuration = () => video?.duration || player.duration || 0;
const toX = (seconds) => (getDuration() ? ((seconds - startSeconds) / getDuration()) * WIDTH : 0);

export function loadVideo(info) {
  video = info;
  startSeconds = currentSeconds = 0;
  player.hidden = info?.source !== "upload";
  getElement("still").hidden = true;
  if (player.hidden) player.removeAttribute("src");
  else player.src = getFileUrl(info.id);
  player.load();
  if (info) showRelevance(null);
}

export function updateVideo(info) {
  video = info;
  showPosition(currentSeconds);
}

export function seekTo(seconds) {
  seconds = Math.max(startSeconds, seconds);
  // At a frame's exact timestamp, a browser may still display the previous frame.
  if (!player.hidden) player.currentTime = seconds + 0.001;
  showPosition(seconds);
}

export function showRelevance(response) {
  const { seconds = [], scores = [] } = response?.relevance ?? {};
  const evidenceSeconds = (response?.evidence ?? []).map((frame) => frame.seconds);
  const timestamps = [...seconds, ...evidenceSeconds];
  if (Math.max(...timestamps) > getDuration()) startSeconds = Math.min(...timestamps);
  const minScore = Math.min(...scores);
  const scoreRange = Math.max(...scores) - minScore || 1;
  const heights = scores.map((score) => HEIGHT * (0.88 - (0.78 * (score - minScore)) / scoreRange));
  const linePath = seconds.map((time, i) => `L${toX(time)},${heights[i]}`).join("");
  const areaPath = `M-9,${HEIGHT + 9}V${heights[0]}${linePath}H${WIDTH + 9}V${HEIGHT + 9}Z`;
  getElement("curve").setAttribute("d", linePath && areaPath);
  getElement("marks").setAttribute("d", evidenceSeconds.map((time) => `M${toX(time)},${HEIGHT}v-16`).join(""));
  if (linePath) getElement("legend").textContent = "Curve: match with the question. Ticks: frames read.";
  else if (response) getElement("legend").textContent = "Ticks: frames read.";
  else getElement("legend").textContent = "Ask, to see which moments match.";
  showPosition(Math.max(startSeconds, currentSeconds));
}

function showPosition(seconds) {
  currentSeconds = seconds;
  getElement("playhead").setAttribute("d", `M${toX(currentSeconds)},0V${HEIGHT}`);
  getElement("now").textContent = timeline.ariaValueText = formatTime(currentSeconds);
  getElement("end").textContent = formatTime(startSeconds + getDuration());
  timeline.ariaValueMin = startSeconds;
  timeline.ariaValueMax = startSeconds + getDuration();
  timeline.ariaValueNow = currentSeconds;
  // Show a stored frame for store clips, which have no file, and for unplayable formats.
  if (player.hidden && video.status === "ready") {
    const url = getFrameUrl(video.id, currentSeconds);
    if (getElement("still").getAttribute("src") !== url) getElement("still").src = url;
    getElement("still").hidden = false;
  }
}

function showStills() {
  player.hidden = true;
  if (video) showPosition(currentSeconds);
}

player.addEventListener("timeupdate", () => player.hidden || showPosition(player.currentTime));
player.addEventListener("error", showStills);
player.addEventListener("loadedmetadata", () => (player.videoWidth ? showPosition(currentSeconds) : showStills()));

timeline.addEventListener("click", (event) => {
  const { left, width } = timeline.getBoundingClientRect();
  seekTo(startSeconds + ((event.clientX - left) / width) * getDuration());
});

timeline.addEventListener("keydown", (event) => {
  const stepSeconds = Math.max(1, getDuration() / 100);
  const endSeconds = startSeconds + getDuration();
  const targetSeconds = { ArrowLeft: currentSeconds - stepSeconds, ArrowRight: currentSeconds + stepSeconds, Home: startSeconds, End: endSeconds }[event.key];
  if (targetSeconds === undefined) return;
  event.preventDefault();
  seekTo(Math.min(endSeconds, targetSeconds));
});
