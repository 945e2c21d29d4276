/* The program that every supervisor runs. It reports its pid and the time on entering main.
 *
 *   tiny                 report, say so on descriptor 3 if s6 has opened it, and wait
 *   tiny detach PIDFILE  the same in the background, for monit
 *   tiny loop            the floor: fork, exec `tiny`, wait, and again
 *   tiny flood           report, print 200 MB in lines of 100 bytes, and report again
 */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void report(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long long message[] = {getpid(), now.tv_sec * 1000000000LL + now.tv_nsec};
    struct sockaddr_un to = {AF_UNIX, "/run/bench/reports"};
    int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    sendto(fd, message, sizeof message, 0, (struct sockaddr *)&to, sizeof to);
    close(fd);
}

static int flood(void) {
    static char block[40 * 100];
    memset(block, 'x', sizeof block);
    for (size_t end = 99; end < sizeof block; end += 100) block[end] = '\n';
    report();
    for (int count = 0; count < 50000; count++)
        if (write(1, block, sizeof block) < 0) return 1;
    report();
    return 0;
}

static int loop(const char *program) {
    for (int count = 0; count < 1000; count++) {
        if (!fork()) _exit(execl(program, program, (char *)NULL));
        wait(NULL);
    }
    return 0;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "flood")) return flood();
    if (!strcmp(mode, "loop")) return loop(argv[0]);
    if (!strcmp(mode, "detach")) {
        pid_t child = fork();
        FILE *file = child ? fopen(argv[2], "w") : NULL;
        if (child) return !file || fprintf(file, "%d\n", child) < 0 || fclose(file);
    }
    report();
    if (write(3, "\n", 1) == 1) close(3);
    return pause();
}
