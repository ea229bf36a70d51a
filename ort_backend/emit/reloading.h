/* Hands a registration on to the file that has taken this library's place.
 *
 * dlopen gives back a library that is loaded under the same path text, without looking at the file. So
 * after a second `apply`, or a change of folder, this library is called in place of the one that is meant.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* glibc 2.33 and 2.34 gave these calls new versions, which would keep a library off older hosts. */
#if defined __x86_64__ && defined __GLIBC__
#define OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
OLDEST(dladdr);
OLDEST(dlerror);
OLDEST(dlopen);
OLDEST(dlsym);
#endif

static int is_there(const char *path, struct stat *file) { return !syscall(SYS_newfstatat, AT_FDCWD, path, file, 0); }

/* The path as it was given, and as it was then from the root. The caller may have used either. */
static char own_paths[2][PATH_MAX];
static struct stat own_file;

__attribute__((constructor)) static void note_own_file(void) {
    Dl_info loaded;
    char folder[PATH_MAX];
    if (!dladdr(own_paths, &loaded) || !is_there(loaded.dli_fname, &own_file)) return;
    snprintf(own_paths[0], PATH_MAX, "%s", loaded.dli_fname);
    if (loaded.dli_fname[0] != '/' && getcwd(folder, sizeof folder) &&
        snprintf(own_paths[1], PATH_MAX, "%s/%s", folder, loaded.dli_fname) >= PATH_MAX)
        own_paths[1][0] = 0;
}

/* Opens `path` under a text that no other file has had: it spells the file's number in `./` and `.//`.
 * The library stays loaded, so that number is not given out again. */
static void *open_anew(const char *path, const struct stat *file) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const uint64_t numbers[] = {file->st_dev, file->st_ino};
    char text[PATH_MAX + 3 * 128], *end = mempcpy(text, path, (size_t)(name - path));
    for (int bit = 0; bit < 128; bit++) end = stpcpy(end, numbers[bit / 64] >> bit % 64 & 1 ? ".//" : "./");
    strcpy(end, name);
    return dlopen(text, RTLD_NOW | RTLD_LOCAL);
}

/* `is_replaced` tells whether the caller can only have meant another file. */
static OrtStatus *register_successors(OrtSessionOptions *options, const OrtApiBase *base, int *is_replaced) {
    int is_own = 0, is_other = 0;
    for (int at = 0; at < 2; at++) {
        struct stat file;
        if (!is_there(own_paths[at], &file)) continue;
        if (file.st_dev == own_file.st_dev && file.st_ino == own_file.st_ino) {
            is_own = 1;
            continue;
        }
        void *successor = open_anew(own_paths[at], &file);
        OrtStatus *(*registration)(OrtSessionOptions *, const OrtApiBase *) =
            successor ? dlsym(successor, "RegisterCustomOps") : NULL;
        if (!registration) return ort->CreateStatus(ORT_FAIL, dlerror());
        TRY(registration(options, base));
        is_other = 1;
    }
    *is_replaced = is_other && !is_own;
    return NULL;
}
