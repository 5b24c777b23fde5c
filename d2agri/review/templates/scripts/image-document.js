// Client-side state of the open image.

import { getJson, postJson, sendRequest } from "d2agri/api.js";
import { Shape } from "d2agri/shapes.js";

/** @import { CellValue } from "d2agri/dom.js" */
/** @import { ViewerImage } from "d2agri/viewer.js" */

/** @typedef {{kind: string}} Edit One of the edits in d2agri.review.edits, with its fields. */

const HTTP_CONFLICT = 409;
const OUTDATED_EDIT_MESSAGE = "Another tab or a new run has changed this image. Its current state is shown.";
// The columns of the measurements start with object, class and flags.
const FLAGS_COLUMN_INDEX = 2;

/** Return 0 for flagged objects, 1 for those that are only cut by the image's edge, and 2 for the others. */
function getReviewRank(flags) {
  if (flags === "") return 2;
  if (flags === "cut_by_edge") return 1;
  return 0;
}

/** An image's objects and measurements as last received from the server, and the queue of its pending edits. */
export class ImageDocument {
  /** @type {Map<number, Shape>} Each shape's `instance` has the object's id and class. */
  shapesById = new Map();
  /** The image's size, version and image-level corrections. Null until `load` has finished. */
  state = null;
  measurements = {
    object_columns: [],
    object_values_by_id: {},
    uncounted_ids: [],
    image_columns: [],
    image_values: [],
  };
  /** Number of edits that the server has not answered yet. */
  pendingEditCount = 0;

  /** Incremented whenever all shapes are replaced. */
  #reloadCount = 0;
  #editQueue = Promise.resolve();
  /** Ids of the objects that are hidden optimistically while their removal is pending. */
  #pendingRemovalIds = new Set();

  /** @param {string} imageId The server's id of the image, which denotes one name and one content. */
  constructor(imageId) {
    this.imageId = imageId;
    this.apiPath = `photos/${imageId}`;
  }

  /** @returns {Shape[]} The shapes that are not being removed, with the flagged ones first. */
  get orderedShapes() {
    const shapes = [...this.shapesById.values()].filter((shape) => !this.#pendingRemovalIds.has(shape.instance.id));
    const shapesByRank = Map.groupBy(shapes, (shape) => getReviewRank(this.getFlags(shape)));
    return [0, 1, 2].flatMap((rank) => shapesByRank.get(rank) ?? []);
  }

  /**
   * Fetch the pixels, the objects and the measurements.
   *
   * @returns {Promise<ViewerImage>} The caller must revoke its object URL.
   */
  async load() {
    const [blob] = await Promise.all([this.#fetchPixels(), this.reloadObjects()]);
    return { url: URL.createObjectURL(blob), width: this.state.width, height: this.state.height };
  }

  /** Fetch the state, the objects and the measurements again. All shapes are replaced. */
  async reloadObjects() {
    const [update] = await Promise.all([getJson(this.apiPath), this.reloadMeasurements()]);
    this.#reloadCount += 1;
    this.shapesById.clear();
    this.#applyUpdate(update);
  }

  /** Fetch the measurements again. The server updates them asynchronously after an edit. */
  async reloadMeasurements() {
    this.measurements = await getJson(`${this.apiPath}/rows`);
  }

  /**
   * Queue an edit. Edits are sent one at a time, since each carries the version that the previous one returned.
   *
   * @param {Edit} edit
   * @returns {Promise<Shape[]>} The shapes that the edit added. Rejects if the edit fails.
   */
  submitEdit(edit) {
    const removedIds = edit.kind === "remove" ? edit.ids : [];
    for (const id of removedIds) this.#pendingRemovalIds.add(id);
    this.pendingEditCount += 1;

    const reloadCount = this.#reloadCount;
    const result = this.#editQueue.then(() => this.#sendEdit(edit, removedIds, reloadCount));
    // A failed edit does not block those behind it.
    this.#editQueue = result.catch(() => {});
    return result;
  }

  /**
   * @param {Shape} shape
   * @returns {CellValue[] | undefined} One value per entry of `measurements.object_columns`, once measured.
   */
  getValues(shape) {
    return this.measurements.object_values_by_id[shape.instance.id];
  }

  /**
   * @param {Shape} shape
   * @returns {string} The object's quality flags, or "".
   */
  getFlags(shape) {
    return this.getValues(shape)?.[FLAGS_COLUMN_INDEX] ?? "";
  }

  async #fetchPixels() {
    const response = await sendRequest("GET", `${this.apiPath}/pixels`);
    return response.blob();
  }

  async #sendEdit(edit, removedIds, reloadCount) {
    try {
      // The edit was queued before a reload, so it must not be sent with the version that the reload returned.
      if (reloadCount !== this.#reloadCount) throw new Error(OUTDATED_EDIT_MESSAGE);
      const update = await postJson(`${this.apiPath}/edits`, { version: this.state.version, edit });
      return this.#applyUpdate(update);
    } catch (error) {
      if (error.status === HTTP_CONFLICT) await this.reloadObjects();
      throw error;
    } finally {
      for (const id of removedIds) this.#pendingRemovalIds.delete(id);
      this.pendingEditCount -= 1;
    }
  }

  /** Merge a response into the state, and return the shapes that it added. */
  #applyUpdate({ added_objects: addedObjects, removed_ids: removedIds = [], ...state }) {
    this.state = { ...this.state, ...state };
    for (const id of removedIds) this.shapesById.delete(id);
    const addedShapes = addedObjects.map(({ polygons, ...instance }) => new Shape(polygons, instance));
    for (const shape of addedShapes) this.shapesById.set(shape.instance.id, shape);
    return addedShapes;
  }
}
