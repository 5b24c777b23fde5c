// Conversions between image pixels and Leaflet's coordinates, where longitude is x and latitude is y.

/** @import { Box, Point } from "d2agri/shapes.js" */

/** Leaflet's planar coordinate reference system, with y pointing down. At zoom 0, one image pixel is one CSS pixel. */
export const IMAGE_CRS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });

/**
 * @param {Point} point
 * @returns {L.LatLng}
 */
export function pointToLatLng([x, y]) {
  return L.latLng(y, x);
}

/**
 * @param {Box} box
 * @returns {L.LatLngBounds}
 */
export function boxToBounds([x1, y1, x2, y2]) {
  return L.latLngBounds(pointToLatLng([x1, y1]), pointToLatLng([x2, y2]));
}

/**
 * @param {L.LatLngBounds} bounds
 * @returns {Box}
 */
export function boundsToBox(bounds) {
  return [bounds.getWest(), bounds.getSouth(), bounds.getEast(), bounds.getNorth()];
}
