// Loading and decoding a case's voxels, as viewer_volumes.py encoded them. Only the open case stays in memory.

const loadedVolumes = new Map();

function volumeArrived(key, encoded) {
  loadedVolumes.set(key, encoded);
}

/** Load a volume script, which calls `volumeArrived`, and resolve to its encoded content. */
function loadScript(key) {
  const script = document.createElement("script");
  script.src = `${REPORT.volumeDirectory}/${key}.js`;
  return new Promise((resolve, reject) => {
    script.onload = () => resolve(loadedVolumes.get(key));
    script.onerror = () => reject(new Error(`Keep the directory ${REPORT.volumeDirectory} beside this page.`));
    document.head.append(script);
  }).finally(() => {
    script.remove();
    loadedVolumes.delete(key);
  });
}

function decodeBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Blob([bytes]);
}

async function inflate(base64) {
  const stream = decodeBase64(base64).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** Decode a JPEG mosaic of axial slices into a volume of the given shape. */
async function decodeMosaic(base64, [width, height, count]) {
  const sheet = await createImageBitmap(decodeBase64(base64));
  const canvas = new OffscreenCanvas(sheet.width, sheet.height);
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(sheet, 0, 0);
  sheet.close();
  const pixels = context.getImageData(0, 0, canvas.width, canvas.height).data;
  const columns = canvas.width / width;
  const voxels = new Uint8Array(width * height * count);
  for (let z = 0, to = 0; z < count; z++) {
    for (let y = 0; y < height; y++) {
      const from = (Math.floor(z / columns) * height + y) * canvas.width + (z % columns) * width;
      for (let x = 0; x < width; x++) voxels[to++] = pixels[4 * (from + x)];
    }
  }
  return voxels;
}

async function decodeValues(encoded, decode) {
  const pairs = Object.entries(encoded).map(async ([name, text]) => [name, await decode(text)]);
  return Object.fromEntries(await Promise.all(pairs));
}

async function decodeVolume(encoded) {
  const [sequences, maps] = await Promise.all([
    decodeValues(encoded.sequences, (text) => decodeMosaic(text, encoded.image.shape)),
    decodeValues(encoded.maps, inflate),
  ]);
  const image = { ...encoded.image, fromFrame: new DOMMatrix(encoded.image.fromFrame) };
  const [toMm, toFile] = [encoded.toMm, encoded.toFile].map((matrix) => new DOMMatrix(matrix));
  return { ...encoded, sequences, maps, image, toMm, toFile };
}
