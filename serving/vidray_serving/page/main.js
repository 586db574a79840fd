// Initialization and uploads.

import { getApiKey, sendRequest, setApiKey } from "./api.js";
import { getElement, createElement, showNotice, showDialog } from "./dom.js";
import { createRow, refreshVideos, searchVideos, selectVideo } from "./library.js";

const RETRY_DELAY_MS = 2000;
let maxUploadMb = Infinity;

async function openSession() {
  for (;;) {
    try {
      await sendRequest("POST", "session");
      return await sendRequest("GET", "service");
    } catch (error) {
      if (error.status === 401) {
        getElement("unlock-text").textContent = getApiKey() ? "That key is wrong. Try again." : "This service needs its API key.";
        await showDialog(getElement("unlock"));
        if (getElement("key").validity.valid) setApiKey(getElement("key").value);
        getElement("key").value = "";
      } else {
        getElement("library-state").textContent = `${error.message} Trying again…`;
        await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      }
    }
  }
}

async function uploadFile(file) {
  if (file.size > maxUploadMb * 2 ** 20) return showNotice(`${file.name} is over the limit of ${maxUploadMb} MB.`);
  const row = createRow(file.name);
  row.button.disabled = true;
  row.progressBar.hidden = false;
  row.detail.textContent = "Uploading…";
  getElement("sending").append(row.item);
  const formData = new FormData();
  formData.append("file", file);
  try {
    selectVideo(await sendRequest("POST", "videos", formData, (fraction) => (row.progressBar.value = fraction)));
    searchVideos("");
    await refreshVideos();
  } catch (error) {
    showNotice(`${file.name} was not added. ${error.message}`);
  }
  row.item.remove();
}

getElement("choose").addEventListener("click", () => getElement("file").click());
getElement("file").addEventListener("change", ({ target }) => {
  [...target.files].forEach(uploadFile);
  target.value = "";
});
getElement("dismiss").addEventListener("click", () => (getElement("notice").hidden = true));

for (const eventType of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(eventType, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    getElement("choose").classList.toggle("over", eventType === "dragover");
    if (eventType === "drop" && !getElement("choose").hidden) [...event.dataTransfer.files].forEach(uploadFile);
  });
}

const serviceInfo = await openSession();
maxUploadMb = serviceInfo.max_upload_mb;
getElement("choose").hidden = !serviceInfo.uploads;
if (!serviceInfo.uploads) getElement("first-step").textContent = "Pick a video from the list.";
getElement("model").textContent = serviceInfo.model;
getElement("limit").textContent = `Drop or choose a file, up to ${maxUploadMb} MB`;
getElement("selector").replaceChildren(
  createElement("option", { value: "" }, "default frames"),
  ...serviceInfo.selectors.map((name) => createElement("option", {}, name)),
);
refreshVideos();
