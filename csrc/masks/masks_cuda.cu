// Mask assembly on the GPU, in one kernel.
#include "common/warp.cuh"
#include "masks/masks.h"

namespace d2agri {
namespace {

constexpr int kBlockSize = 256;
constexpr int kTileSize = kWarpSize;      // pixels per side
constexpr int kMaxCells = 2 * kTileSize;  // that a tile reads along one axis

// The interpolation table of a tile along one axis, in shared memory.
struct TileAxis {
  int cell_count;
  int cells[kMaxCells];                 // the map rows or columns to load
  int low[kTileSize], high[kTileSize];  // per pixel, indices into `cells`
  float low_weight[kTileSize], high_weight[kTileSize];

  // Called by one warp, with the `weights` of one pixel per lane. `cells` is the contiguous range that the tile reads.
  // If the map is downsampled so much that this range exceeds kMaxCells, it lists two cells per pixel instead.
  __device__ void fill(const LinearWeights& weights) {
    const int lane = threadIdx.x % kWarpSize;
    const int first_cell = -warp_reduce_max(-weights.low);
    const int range_size = warp_reduce_max(weights.high) - first_cell + 1;
    const bool is_contiguous = range_size <= kMaxCells;
    cells[2 * lane] = is_contiguous ? first_cell + 2 * lane : weights.low;
    cells[2 * lane + 1] = is_contiguous ? first_cell + 2 * lane + 1 : weights.high;
    low[lane] = is_contiguous ? weights.low - first_cell : 2 * lane;
    high[lane] = is_contiguous ? weights.high - first_cell : 2 * lane + 1;
    low_weight[lane] = weights.low_weight;
    high_weight[lane] = weights.high_weight;
    if (lane == 0) cell_count = min_value(range_size, kMaxCells);
  }
};

// Returns one cell of a mask's map, or of its linear combination of the prototypes.
__device__ float compute_cell(const MaskParams& params, int64_t mask_index, int row, int column) {
  const int64_t map_size = int64_t(params.height) * params.width;
  const float* cell = params.maps + int64_t(row) * params.width + column;
  if (!params.coefficients) return cell[mask_index * map_size];
  float sum = 0;
#pragma unroll 8
  for (int map_index = 0; map_index < params.map_count; ++map_index) {
    sum += params.coefficients[mask_index * params.map_count + map_index] * cell[map_index * map_size];
  }
  return sum;
}

// Grid: (mask_count, blocks per mask), with a grid-stride loop along y over the 32 x 32 pixel tiles of the window.
// Block: kBlockSize threads.
// Reads maps (map_count, height, width) and coefficients (mask_count, map_count); writes pixels (capacity).
//
// Per tile, warps 0 and 1 build the interpolation tables of x and y. The block then computes each cell under the tile
// once, into shared memory. Finally each warp interpolates and thresholds whole pixel rows, so stores are coalesced.
__global__ void assemble_masks_kernel(MaskParams params) {
  __shared__ TileAxis x, y;
  __shared__ float cell_values[kMaxCells][kMaxCells];
  const int mask_index = blockIdx.x;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (!params.is_writable(mask_index)) return;
  const Box<int> window = params.windows[mask_index];
  const Box<float> frame = params.frames[mask_index];
  const int window_width = window.x2 - window.x1;
  const int window_height = window.y2 - window.y1;
  const int tiles_per_row = ceil_div(window_width, kTileSize);
  bool* pixels = params.pixels + params.get_start(mask_index);

  for (int64_t tile = blockIdx.y; tile < tiles_per_row * ceil_div(window_height, kTileSize); tile += gridDim.y) {
    const int top = tile / tiles_per_row * kTileSize;
    const int left = tile % tiles_per_row * kTileSize;
    const int row_count = min_value(kTileSize, window_height - top);
    const int column_count = min_value(kTileSize, window_width - left);
    if (warp == 0) {
      const int pixel_x = window.x1 + left + min_value(lane, column_count - 1);
      x.fill({pixel_x, frame.x1, frame.x2, params.width, params.coefficients != nullptr});
    }
    if (warp == 1) {
      const int pixel_y = window.y1 + top + min_value(lane, row_count - 1);
      y.fill({pixel_y, frame.y1, frame.y2, params.height, params.coefficients != nullptr});
    }
    __syncthreads();

    for (int cell = threadIdx.x; cell < y.cell_count * x.cell_count; cell += kBlockSize) {
      cell_values[cell / x.cell_count][cell % x.cell_count] =
          compute_cell(params, mask_index, y.cells[cell / x.cell_count], x.cells[cell % x.cell_count]);
    }
    __syncthreads();

    const auto interpolate_x = [&](const float* cell_row) {
      return x.low_weight[lane] * cell_row[x.low[lane]] + x.high_weight[lane] * cell_row[x.high[lane]];
    };
    for (int row = warp; row < row_count && lane < column_count; row += kBlockSize / kWarpSize) {
      const float value = y.low_weight[row] * interpolate_x(cell_values[y.low[row]]) +
                          y.high_weight[row] * interpolate_x(cell_values[y.high[row]]);
      pixels[int64_t(top + row) * window_width + left + lane] = value > params.threshold;
    }
    __syncthreads();
  }
}

}  // namespace

void assemble_masks_cuda(const MaskParams& params, Stream stream) {
  if (params.mask_count == 0) return;
  // The window sizes are in device memory, so the grid is sized from `capacity`: a window of twice the mean area takes
  // one iteration of the grid-stride loop.
  const int64_t tile_count = ceil_div(2 * params.capacity / params.mask_count, kTileSize * kTileSize);
  const Grid grid(params.mask_count, clamp<int64_t>(tile_count, 1, Grid::kMaxSizeYZ));
  launch_kernel(assemble_masks_kernel, grid, kBlockSize, stream, params);
}

}  // namespace d2agri
