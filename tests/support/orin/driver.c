// Stands in for libcuda.so.1, as far as edgekit asks it which GPU this is.
#include <string.h>

int cuInit(unsigned flags) { return 0; }

int cuDeviceGetName(char* name, int size, int device) { return strncpy(name, "Orin", size), 0; }

int cuDeviceGetAttribute(int* value, int which, int device) {
    switch (which) {
        case 16: return *value = 16, 0;  // multiprocessors
        case 18: return *value = 1, 0;   // integrated
        case 75: return *value = 8, 0;   // the compute capability, 8.7
        case 76: return *value = 7, 0;
        default: return 1;
    }
}
