// The tiled GEMM of gemm.cl in CUDA. With -DRACY both barriers are left out.
#define TILE 16
#ifdef RACY
#define SYNC()
#else
#define SYNC() __syncthreads()
#endif

__global__ void gemm(int m, int n, int k, const float *a, const float *b, float *c) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, column = blockIdx.y * TILE + x, row = blockIdx.x * TILE + y;
    float sum = 0;
    for (int start = 0; start < k; start += TILE) {
        a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        b_tile[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
        SYNC();
        for (int i = 0; i < TILE; i++) sum += a_tile[y][i] * b_tile[i][x];
        SYNC();
    }
    if (row < m && column < n) c[row * n + column] = sum;
}

extern "C" int launch(int m, int n, int k, const float *a, const float *b, float *c, cudaStream_t stream) {
    dim3 grid((m + TILE - 1) / TILE, (n + TILE - 1) / TILE);
    gemm<<<grid, dim3(TILE, TILE), 0, stream>>>(m, n, k, a, b, c);
    return cudaGetLastError();
}
