/* Simulates a loss of power, by recording what a process has synced.
 *
 * With LD_PRELOAD, this replaces fsync and fdatasync. Each call saves under $SHADOW what it has
 * made durable: a file's bytes as "file-INODE", or a folder's entries as "folder-INODE". From
 * those alone, test_crashes.py rebuilds a disk that has lost everything else. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void copy_entries(const char *path, FILE *out) {
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));)
        fprintf(out, "%s %lu %s\n", entry->d_type == DT_DIR ? "folder" : "file",
                (unsigned long)entry->d_ino, entry->d_name);
    closedir(folder);
}

static void copy_bytes(int fd, FILE *out) {
    char bytes[1 << 16];
    ssize_t count;
    for (off_t at = 0; (count = pread(fd, bytes, sizeof bytes, at)) > 0; at += count)
        fwrite(bytes, 1, count, out);
}

int fsync(int fd) {
    struct stat status;
    char path[64], pending[4096], shadow[4096];
    if (fstat(fd, &status)) return -1;
    int is_folder = S_ISDIR(status.st_mode);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    snprintf(pending, sizeof pending, "%s/pending-%ld", getenv("SHADOW"), syscall(SYS_gettid));
    snprintf(shadow, sizeof shadow, "%s/%s-%lu", getenv("SHADOW"), is_folder ? "folder" : "file",
             (unsigned long)status.st_ino);
    FILE *out = fopen(pending, "w");
    if (is_folder) copy_entries(path, out);
    else copy_bytes(fd, out);
    return fclose(out) || rename(pending, shadow) ? -1 : 0;
}

int fdatasync(int fd) { return fsync(fd); }
