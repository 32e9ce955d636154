// Holds a pod's namespaces. A first process gets only the signals that it handles.
#include <signal.h>
#include <unistd.h>

static void stop(int signal_number) {
    (void)signal_number;
    _exit(0);
}

int main(void) {
    signal(SIGTERM, stop);
    for (;;) pause();
}
