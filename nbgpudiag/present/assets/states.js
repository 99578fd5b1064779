// Holds the charts' pictures. If Bokeh draws in their place, it tells the kernel so, once for each view of a panel.
// Core widgets give a script one way to do that: a click on a hidden button.
class FallbackElement extends HTMLElement {
  connectedCallback() {
    setTimeout(() => reportDrawn(findPanel(this))); // after the charts have read the same update
  }
}

function reportDrawn(panel) {
  const button = panel?.querySelector("button.nbg-drawn");
  if (!button || panel.hasReportedDrawn || !panel.querySelector("nbg-charts[drawn]")) return;
  panel.hasReportedDrawn = true;
  button.click();
}

customElements.define("nbg-fallback", FallbackElement);
