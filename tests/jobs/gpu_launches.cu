// For each line of input, launches empty kernels through the CUDA runtime, and prints the seconds for one.
#include <chrono>
#include <cstdio>

constexpr int LAUNCHES = 10000;

__global__ void nothing() {}

int main()
{
	while (getchar() != EOF) {
		const auto start = std::chrono::steady_clock::now();
		for (int i = 0; i < LAUNCHES; i++)
			nothing<<<1, 1>>>();
		if (cudaDeviceSynchronize() || cudaGetLastError())
			return 1;
		printf("%g\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / LAUNCHES);
		fflush(stdout);
	}
}
