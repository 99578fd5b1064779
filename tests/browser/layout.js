// Defines `findLayoutFaults(panel)`: the text that is cut off or overlaps, and the code that has no room.
// It must run before the page's own scripts, in order to see what they write on a canvas.
(() => {
  const SLACK_PX = 1.5;
  const LEAST_CODE_PX = 200; // about 26 characters

  // A canvas keeps no text, so note the labels of its latest frame.
  const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.clearRect = function (...area) {
    this.canvas.labels = [];
    clearRect.apply(this, area);
  };
  CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
    const size = this.measureText(text);
    const corner = this.getTransform().transformPoint({ x: x - size.actualBoundingBoxLeft, y: y - size.actualBoundingBoxAscent });
    const height = size.actualBoundingBoxAscent + size.actualBoundingBoxDescent;
    this.canvas.labels?.push({ text, box: new DOMRect(corner.x, corner.y, size.width, height) });
    fillText.call(this, text, x, y);
  };

  function findCanvases(root) {
    return [...root.querySelectorAll("*")].flatMap((element) => {
      if (element.labels?.length && element.matches("canvas")) return [element];
      return element.shadowRoot ? findCanvases(element.shadowRoot) : [];
    });
  }

  function overlap(a, b, slackY = SLACK_PX) {
    const width = Math.min(a.right, b.right) - Math.max(a.left, b.left);
    const height = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
    return width > SLACK_PX && height > slackY;
  }

  function sticksOut(box, frame) {
    return box.left < frame.left - SLACK_PX || box.right > frame.right + SLACK_PX;
  }

  // Each line of visible text, with the boxes that it must stay in.
  function listLines(root) {
    const lines = [];
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      if (!node.data.trim() || !node.parentElement.checkVisibility({ visibilityProperty: true })) continue;
      const frames = [];
      for (let parent = node.parentElement; parent !== root.parentElement; parent = parent.parentElement) {
        if (!parent.matches("svg *") && getComputedStyle(parent).display !== "inline") frames.push(parent);
      }
      if (frames.some((frame) => !frame.matches("button") && endsInEllipsis(frame))) continue;
      const segment = node.parentElement.closest(".nbg-bar > span")?.getBoundingClientRect();
      for (const words of node.data.matchAll(/\S.*\S|\S/g)) {
        const range = new Range();
        range.setStart(node, words.index);
        range.setEnd(node, words.index + words[0].length);
        for (const box of range.getClientRects()) {
          if (segment && !overlap(box, segment)) continue; // a label that has wrapped out of sight
          lines.push({ text: words[0].slice(0, 40), box, frames: frames.map((frame) => frame.getBoundingClientRect()) });
        }
      }
    }
    return lines;
  }

  function endsInEllipsis(element) {
    const style = getComputedStyle(element);
    return style.textOverflow === "ellipsis" && style.whiteSpace === "nowrap";
  }

  function checkLines(lines) {
    const faults = [];
    lines.forEach(({ text, box, frames }, index) => {
      const spacePx = box.height / 2; // a space may hang over the end of a line
      const inked = new DOMRect(box.x, box.y, box.width - (frames.length > 1 ? spacePx : 0), box.height);
      if (frames.some((frame) => sticksOut(inked, frame))) faults.push(`cut off: ${text}`);
      const other = lines.slice(0, index).find((earlier) => overlap(box, earlier.box, box.height / 3));
      if (other) faults.push(`overlap: ${other.text} and ${text}`);
    });
    return faults;
  }

  function checkCanvas(canvas) {
    const frames = [new DOMRect(0, 0, canvas.width, canvas.height)];
    return checkLines(canvas.labels.map((label) => ({ ...label, frames })));
  }

  // An image hides its text, so lay out a copy of the same size in the page.
  function checkPicture(image) {
    const copy = document.body.appendChild(document.createElement("div"));
    copy.style.cssText = `position: fixed; width: ${image.width}px`;
    copy.innerHTML = atob(image.src.split(",")[1]);
    const lines = listLines(copy);
    const tiny = lines.filter(({ box }) => box.height < 11).map(({ text }) => `too small: ${text}`);
    copy.remove();
    return [...checkLines(lines), ...tiny];
  }

  function checkCode(code) {
    const { width, height } = code.getBoundingClientRect();
    const lineCount = code.textContent.split("\n").length;
    const wraps = height > (lineCount + 0.5) * parseFloat(getComputedStyle(code).lineHeight);
    const room = code.closest("td")?.clientWidth ?? width;
    return wraps && room < LEAST_CODE_PX ? [`no room: ${code.textContent.slice(0, 40)}`] : [];
  }

  window.chartsHaveFollowed = (panel) => {
    const widths = [...panel.querySelectorAll("nbg-charts > div")].map((chart) => chart.clientWidth);
    return findCanvases(panel).every((canvas, index) => Math.abs(canvas.clientWidth - widths[index]) <= SLACK_PX);
  };
  window.listCanvasLabels = (panel) => findCanvases(panel).map((canvas) => canvas.labels.map(({ text }) => text));
  window.findLayoutFaults = (panel) => {
    const visible = (selector) => [...panel.querySelectorAll(selector)].filter((element) => element.checkVisibility());
    const scrolling = [panel, ...visible(".nbg-scroll, button")].filter((box) => box.scrollWidth > box.clientWidth + 1);
    return [
      ...scrolling.map((box) => `too wide: ${box.innerText.slice(0, 40)}`),
      ...checkLines(listLines(panel)),
      ...findCanvases(panel).flatMap(checkCanvas),
      ...visible("img[src^='data:image/svg']").flatMap(checkPicture),
      ...visible("pre, td code, .nbg-where code").flatMap(checkCode),
    ];
  };
})();
