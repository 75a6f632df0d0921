// What a careful C programmer writes: one run at a time, sizes fixed at compile time,
// xoshiro256++, ziggurat normals, step sizes tabulated once.
// Usage: loop WORKLOAD. Prints nanoseconds per step, then a checksum. Built by peers.py.
// The tables are random: the program is a yardstick for time, not a source of results.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#define NZ (NX + NU)
#define FOR(i, n) for (int i = 0; i < (n); i++)
typedef struct { uint64_t s[4]; } Rng;
static inline uint64_t rotl(uint64_t x, int k) { return x << k | x >> (64 - k); }
static inline uint64_t next(Rng *g) {
  uint64_t *s = g->s, r = rotl(s[0] + s[3], 23) + s[0], t = s[1] << 17;
  s[2] ^= s[0]; s[3] ^= s[1]; s[1] ^= s[2]; s[0] ^= s[3]; s[2] ^= t; s[3] = rotl(s[3], 45);
  return r;
}
static Rng seeded(uint64_t n) {
  Rng g = {{n * 0x9E3779B97F4A7C15u + 1, 0xBF58476D1CE4E5B9u, 0x94D049BB133111EBu, n}};
  FOR(i, 20) next(&g);
  return g;
}
static inline double uniform(Rng *g) { return (int64_t)(next(g) >> 11) * 0x1p-53; }
static double edge[257], height[257];
static void ziggurat(void) {
  double r = 3.6541528853610088, area = 0.00492867323399;
  edge[0] = area / exp(-r * r / 2); edge[1] = r;
  for (int i = 2; i < 256; i++) edge[i] = sqrt(-2 * log(area / edge[i - 1] + exp(-edge[i - 1] * edge[i - 1] / 2)));
  FOR(i, 257) height[i] = exp(-edge[i] * edge[i] / 2);
}
static inline __attribute__((always_inline)) double normal(Rng *g) {
  for (;;) {
    uint64_t b = next(g); int i = b & 255; double x = ((int64_t)b >> 11) * 0x1p-52 * edge[i];
    if (__builtin_expect(fabs(x) < edge[i + 1], 1)) return x;
    if (i == 0) {
      double t, y;
      do { t = -log(1 - uniform(g)) / edge[1]; y = -log(1 - uniform(g)); } while (2 * y < t * t);
      return copysign(edge[1] + t, x);
    }
    if (height[i] + uniform(g) * (height[i + 1] - height[i]) < exp(-x * x / 2)) return x;
  }
}
enum { N = 256, T = 5000 };
static double al[T], be[T], A[NX][NZ], M[DL][DL], bv[DL];
static double lsa(Rng g) {
  double th[DL] = {0}, sum[DL] = {0}, d[DL], out = 0;
  FOR(k, T) {
    FOR(r, DL) { d[r] = bv[r]; FOR(c, DL) d[r] -= (M[r][c] + 2 * normal(&g)) * th[c]; }
    FOR(r, DL) sum[r] += th[r] += .005 * d[r];
  }
  FOR(r, DL) out += sum[r] / T;
  return out / DL;
}
static double lqr(Rng g) {
  double K[NU][NX] = {0}, E[NU][NX], Om[NZ][NZ] = {0}, J = 0, z[NZ] = {0}, y[NZ];
  FOR(r, NZ) Om[r][r] = 1;
  FOR(k, T) {
    FOR(r, NX) { y[r] = .5 * normal(&g); FOR(c, NZ) y[r] += A[r][c] * z[c]; }
    FOR(r, NU) { y[NX + r] = .5 * normal(&g); FOR(c, NX) y[NX + r] -= K[r][c] * y[c]; }
    double cost = 0; FOR(r, NZ) cost += z[r] * z[r];
    double d = cost - J, b = .001 * be[k];
    FOR(r, NZ) { double p = 0, q = 0; FOR(c, NZ) { p += Om[r][c] * y[c]; q += Om[r][c] * z[c]; } d += p * y[r] - q * z[r]; }
    FOR(r, NU) FOR(c, NX) { E[r][c] = -Om[NX + r][c]; FOR(j, NU) E[r][c] += Om[NX + r][NX + j] * K[j][c]; }
    FOR(r, NU) FOR(c, NX) K[r][c] -= .01 * al[k] * E[r][c];
    FOR(r, NZ) FOR(c, NZ) Om[r][c] += b * d * z[r] * z[c];
    J += b * (cost - J); memcpy(z, y, sizeof z);
  }
  return K[0][0];
}
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + 1e-9 * t.tv_nsec; }
int main(int argc, char **argv) {
  ziggurat(); Rng g = seeded(99999);
  FOR(k, T) { al[k] = 1 / (k + 100.); be[k] = pow(al[k], 2. / 3); }
  FOR(r, NX) FOR(c, NZ) A[r][c] = .5 * (r == c) + (c < NX ? .01 : .2) * normal(&g);
  FOR(r, DL) FOR(c, DL) bv[r] += M[r][c] = (r == c) + normal(&g) * .1;
  struct { const char *name; double (*run)(Rng); } work[] = {{"lsa", lsa}, {"lqr", lqr}};
  FOR(w, 2) {
    if (argc < 2 || strcmp(argv[1], work[w].name)) continue;
    double best = 1e9, sum = 0;
    FOR(rep, 3) { double t = now(); sum = 0; FOR(i, N) sum += work[w].run(seeded(i)); best = fmin(best, now() - t); }
    printf("%.2f %g\n", best / N / T * 1e9, sum / N);
  }
}
