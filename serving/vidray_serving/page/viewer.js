// The selected video, with its questions and answers.

import { getFrameUrl, sendRequest, getVideoPath } from "./api.js";
import { getElement, formatTime, createElement, setText } from "./dom.js";
import * as timeline from "./timeline.js";

export let currentVideo = null;
const answersByVideo = new Map();

export function openVideo(info, seconds) {
  if (info?.id !== currentVideo?.id) {
    timeline.loadVideo(info);
    getElement("answers").replaceChildren(...(answersByVideo.get(info?.id) ?? []));
  }
  currentVideo = info;
  getElement("welcome").hidden = Boolean(info);
  getElement("viewer").hidden = !info;
  if (!info) return;
  setText(getElement("title"), info.name);
  setText(getElement("video-state"), { indexing: "Indexing. You can ask as soon as that ends.", ready: "" }[info.status] ?? `This file cannot be used: ${info.reason}`);
  getElement("video-state").classList.toggle("error", info.status === "failed");
  getElement("screen").hidden = info.status === "failed";
  getElement("delete").hidden = info.source !== "upload";
  getElement("controls").disabled = info.status !== "ready";
  timeline.updateVideo(info);
  if (seconds !== undefined) timeline.seekTo(seconds);
}

export function removeVideo(id) {
  answersByVideo.delete(id);
  if (currentVideo?.id === id) openVideo(null);
}

async function requestAnswer(action, heading, body) {
  const { id } = currentVideo;
  const answerElement = createElement("p", { className: "answer pending" }, "Reading the frames…");
  const card = createElement("li", {}, createElement("p", { className: "question muted" }, heading), answerElement);
  answersByVideo.set(id, [card, ...(answersByVideo.get(id) ?? [])]);
  getElement("answers").prepend(card);
  try {
    const selector = getElement("selector").value || null;
    const response = await sendRequest("POST", `${getVideoPath(id)}/${action}`, { ...body, selector });
    answerElement.textContent = (response.answer ?? response.caption) || "(no words)";
    const thumbnails = response.evidence.map((frame) => createThumbnail(id, frame, response));
    card.append(createElement("div", { className: "evidence" }, ...thumbnails));
    if (currentVideo?.id === id) timeline.showRelevance(response);
  } catch (error) {
    answerElement.textContent = error.message;
    answerElement.classList.add("error");
  }
  answerElement.classList.remove("pending");
}

function createThumbnail(id, { seconds, score, share }, response) {
  const shareText = share === null ? "" : `${Math.round(100 * share)}%`;
  const seekToFrame = () => {
    timeline.showRelevance(response);
    timeline.seekTo(seconds);
    getElement("screen").scrollIntoView({ block: "nearest" });
  };
  const title = `Go to ${formatTime(seconds)}. Score ${score.toFixed(3)}${shareText && `, ${shareText} of the answer`}`;
  return createElement(
    "button",
    { onclick: seekToFrame, title, ariaLabel: title },
    createElement("img", { src: getFrameUrl(id, seconds), alt: "" }),
    createElement("span", {}, createElement("time", {}, formatTime(seconds)), createElement("span", { className: "muted" }, shareText)),
  );
}

getElement("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = getElement("question").value;
  getElement("question").value = "";
  requestAnswer("ask", question, { question });
});

getElement("caption").addEventListener("click", () => requestAnswer("caption", "Caption", {}));
