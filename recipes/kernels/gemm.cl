// A tiled GEMM, C = A B, all row-major. With -DRACY both barriers are left out.
#define TILE 16
#ifdef RACY
#define SYNC()
#else
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#endif

__kernel void gemm(int m, int n, int k, __global const float *a, __global const float *b, __global float *c) {
    __local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1), column = get_global_id(0), row = get_global_id(1);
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
