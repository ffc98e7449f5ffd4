<?php

// The callers, the origin and the dialogue with the test, shared by the PHP applications.

declare(strict_types=1);

const TTL = 2;
const LONG_TTL = 1000;

function port(): int
{
    return (int) $_SERVER['argv'][1];
}

/**
 * Runs a job in many processes, each with connections of its own, as under PHP-FPM.
 *
 * @param callable(): string $job
 * @return array<string, int> how often each word was returned
 */
function together(callable $job, int $callers = 50): array
{
    [$ours, $theirs] = stream_socket_pair(STREAM_PF_UNIX, STREAM_SOCK_STREAM, 0);
    for ($caller = 0; $caller < $callers; $caller++) {
        if (pcntl_fork() === 0) {
            fclose($ours);
            fread($theirs, 1);
            fwrite($theirs, $job() . ' ');
            // PHP's own shutdown would take the processor from the callers that are still at work.
            posix_kill(posix_getpid(), SIGKILL);
        }
    }
    fclose($theirs);
    stream_socket_shutdown($ours, STREAM_SHUT_WR);
    $words = str_word_count(stream_get_contents($ours), 1);
    while (pcntl_wait($status) > 0) {
        continue;
    }
    return array_count_values($words);
}

/**
 * @param callable(): array<string, int|string> $state
 * @param callable(Closure(): string): string $read is handed the origin
 */
function serve(callable $state, callable $read): void
{
    $caller = function () use ($read): string {
        $calls = '';
        $row = $read(function () use (&$calls): string {
            $calls .= ' origin';
            usleep(100_000);
            return 'row';
        });
        return $row . $calls;
    };
    while ($line = fgets(STDIN)) {
        if ($line === "state\n") {
            echo http_build_query($state(), '', ' '), "\n";
        } else {
            $counts = together($caller);
            echo $counts['row'] ?? 0, ' ', $counts['origin'] ?? 0, "\n";
        }
    }
}
