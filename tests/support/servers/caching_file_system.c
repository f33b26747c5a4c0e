/* One NFS-like client of a backing directory, on FUSE. caching_file_system.py builds it and describes its behaviour.
 * Usage: PROGRAM BACKING_DIRECTORY QUOTA_FLAG_FILE CACHE_SECONDS LATENCY_SECONDS MOUNT_POINT >>REQUEST_LOG
 *
 * The backing directory is the process's root directory, so each FUSE path is valid as it is.
 */
#define FUSE_USE_VERSION 31
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <libgen.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK_BYTES = 4096 };

static int quota_flag_directory;
static const char *quota_flag_name;
static double cache_seconds, latency_seconds;

static void wait_for_server(const char *handler, const char *path) {
    dprintf(STDOUT_FILENO, "%s %s\n", handler + strlen("handle_"), path ? path : "-");
    if (latency_seconds > 0) usleep(latency_seconds * 1e6);
}

/* Converts a system call's result to a FUSE reply, after one round trip. */
static int make_logged_reply(const char *handler, const char *path, long result) {
    int reply = result < 0 ? -errno : result;
    wait_for_server(handler, path);
    return reply;
}

#define make_reply(result) make_logged_reply(__func__, path, result)

/* The negative look-up cache. The kernel holds the positive one, but cannot drop a directory's negative entries. */

struct lookup {
    char *path;
    double missing_at, listed_at;
};

static void *lookups;
static pthread_mutex_t lookups_mutex = PTHREAD_MUTEX_INITIALIZER;

static double get_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int compare_lookups(const void *left, const void *right) {
    return strcmp(((const struct lookup *)left)->path, ((const struct lookup *)right)->path);
}

static struct lookup *get_lookup(const char *path) {
    struct lookup key = {.path = (char *)path};
    pthread_mutex_lock(&lookups_mutex);
    struct lookup **node = tsearch(&key, &lookups, compare_lookups);
    if (*node == &key) {
        *node = calloc(1, sizeof key);
        (*node)->path = strdup(path);
    }
    struct lookup *lookup = *node;
    pthread_mutex_unlock(&lookups_mutex);
    return lookup;
}

static int is_cached_as_missing(const char *path) {
    double missing_at = get_lookup(path)->missing_at;
    return get_time() < missing_at + cache_seconds && missing_at > get_lookup(dirname(strdupa(path)))->listed_at;
}

/* The reply to a call that creates `path`. Whether it succeeds or finds EEXIST, the negative entry is obsolete. */
static int make_creation_reply(const char *path, long result) {
    int reply = make_logged_reply("handle_create", path, result);
    get_lookup(path)->missing_at = 0;
    return reply;
}

/* Open files. */

struct handle {
    int descriptor;
    atomic_int deferred_error;
};

static struct handle *get_handle(struct fuse_file_info *file) { return (struct handle *)file->fh; }

static int attach_handle(struct fuse_file_info *file, int descriptor) {
    if (descriptor < 0) return descriptor;
    file->fh = (uintptr_t)calloc(1, sizeof(struct handle));
    get_handle(file)->descriptor = descriptor;
    return 0;
}

/* Close-to-open consistency. ESTALE makes the kernel repeat the look-up of a name that another client removed. */
static int handle_open(const char *path, struct fuse_file_info *file) {
    int descriptor = make_reply(open(path, file->flags));
    if (descriptor == -ENOENT) return -ESTALE;
    fuse_invalidate_path(fuse_get_context()->fuse, path);
    return attach_handle(file, descriptor);
}

static int handle_create(const char *path, mode_t mode, struct fuse_file_info *file) {
    return attach_handle(file, make_creation_reply(path, open(path, file->flags, mode)));
}

static int handle_read(const char *path, char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    return make_reply(pread(get_handle(file)->descriptor, data, size, offset));
}

/* Over quota, only the bytes that fit in the file's allocated blocks are stored, but the call succeeds. */
static int handle_write(const char *path, const char *data, size_t size, off_t offset, struct fuse_file_info *file) {
    struct handle *handle = get_handle(file);
    size_t stored_size = size;
    struct stat attributes;
    if (faccessat(quota_flag_directory, quota_flag_name, F_OK, 0) == 0 && fstat(handle->descriptor, &attributes) == 0) {
        off_t allocated_size = (attributes.st_size + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
        off_t free_size = allocated_size - (file->flags & O_APPEND ? attributes.st_size : offset);
        if (free_size < (off_t)size) {
            stored_size = free_size > 0 ? free_size : 0;
            handle->deferred_error = EDQUOT;
        }
    }
    int reply = make_reply(pwrite(handle->descriptor, data, stored_size, offset));
    return reply == (int)stored_size ? (int)size : reply;
}

static int handle_flush(const char *, struct fuse_file_info *file) {
    return -atomic_exchange(&get_handle(file)->deferred_error, 0);
}

static int handle_fsync(const char *path, int, struct fuse_file_info *file) { return handle_flush(path, file); }

static int handle_release(const char *, struct fuse_file_info *file) {
    close(get_handle(file)->descriptor);
    free(get_handle(file));
    return 0;
}

/* Directories. */

static int handle_opendir(const char *path, struct fuse_file_info *file) {
    get_lookup(path)->listed_at = get_time();
    return handle_open(path, file);
}

static int handle_readdir(const char *path, void *buffer, fuse_fill_dir_t add_entry, off_t, struct fuse_file_info *file,
                          enum fuse_readdir_flags) {
    DIR *directory = fdopendir(dup(get_handle(file)->descriptor));
    if (!directory) return -errno;
    rewinddir(directory);
    for (struct dirent *entry; (entry = readdir(directory));) {
        struct stat attributes = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        add_entry(buffer, entry->d_name, &attributes, 0, 0);
    }
    return make_reply(closedir(directory));
}

/* Attributes and names. */

static int handle_getattr(const char *path, struct stat *attributes, struct fuse_file_info *file) {
    if (file) return make_reply(fstat(get_handle(file)->descriptor, attributes));
    if (is_cached_as_missing(path)) return -ENOENT;
    double requested_at = get_time();
    int reply = make_reply(lstat(path, attributes));
    if (reply == -ENOENT) get_lookup(path)->missing_at = requested_at;
    return reply;
}

static int handle_truncate(const char *path, off_t size, struct fuse_file_info *file) {
    return make_reply(file ? ftruncate(get_handle(file)->descriptor, size) : truncate(path, size));
}

static int handle_chmod(const char *path, mode_t mode, struct fuse_file_info *) { return make_reply(chmod(path, mode)); }

static int handle_chown(const char *path, uid_t user, gid_t group, struct fuse_file_info *) {
    return make_reply(lchown(path, user, group));
}

static int handle_utimens(const char *path, const struct timespec times[2], struct fuse_file_info *) {
    return make_reply(utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW));
}

static int handle_readlink(const char *path, char *target, size_t size) {
    int length = make_reply(readlink(path, target, size - 1));
    if (length < 0) return length;
    target[length] = '\0';
    return 0;
}

static int handle_mkdir(const char *path, mode_t mode) { return make_creation_reply(path, mkdir(path, mode)); }

static int handle_mknod(const char *path, mode_t mode, dev_t device) {
    return make_creation_reply(path, mknod(path, mode, device));
}

static int handle_symlink(const char *target, const char *path) {
    return make_creation_reply(path, symlink(target, path));
}

static int handle_link(const char *source, const char *path) { return make_creation_reply(path, link(source, path)); }

static int handle_rename(const char *source, const char *path, unsigned flags) {
    return flags ? -EINVAL : make_creation_reply(path, renameat(AT_FDCWD, source, AT_FDCWD, path));
}

static int handle_unlink(const char *path) { return make_reply(unlink(path)); }

static int handle_rmdir(const char *path) { return make_reply(rmdir(path)); }

static int handle_statfs(const char *path, struct statvfs *usage) { return make_reply(statvfs("/", usage)); }

static void *handle_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->want &= ~(FUSE_CAP_READDIRPLUS | FUSE_CAP_READDIRPLUS_AUTO);
    config->attr_timeout = config->entry_timeout = cache_seconds;
    config->negative_timeout = 0;
    config->use_ino = config->hard_remove = 1;
    return NULL;
}

static const struct fuse_operations operations = {
    .init = handle_init,         .getattr = handle_getattr,   .statfs = handle_statfs,   .open = handle_open,
    .create = handle_create,     .read = handle_read,         .write = handle_write,     .flush = handle_flush,
    .fsync = handle_fsync,       .release = handle_release,   .opendir = handle_opendir, .readdir = handle_readdir,
    .releasedir = handle_release, .truncate = handle_truncate, .chmod = handle_chmod,     .chown = handle_chown,
    .utimens = handle_utimens,   .readlink = handle_readlink, .mkdir = handle_mkdir,     .mknod = handle_mknod,
    .symlink = handle_symlink,   .link = handle_link,         .rename = handle_rename,   .unlink = handle_unlink,
    .rmdir = handle_rmdir,
};

int main(int argument_count, char **arguments) {
    if (argument_count != 6) return 2;
    quota_flag_name = strrchr(arguments[2], '/') + 1;
    quota_flag_directory = open(dirname(strdup(arguments[2])), O_PATH);
    cache_seconds = atof(arguments[3]);
    latency_seconds = atof(arguments[4]);
    umask(0);

    struct fuse_args fuse_arguments = FUSE_ARGS_INIT(1, arguments);
    struct fuse *fuse = fuse_new(&fuse_arguments, &operations, sizeof operations, NULL);
    if (!fuse || fuse_mount(fuse, arguments[5]) || chroot(arguments[1])) return 1;
    return fuse_loop_mt(fuse, 0);
}
