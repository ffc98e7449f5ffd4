<?php

// Requests that ../outages.rs starts one at a time, through phpredis. Each connects, as under PHP-FPM.

declare(strict_types=1);

[, $port, $kind] = $_SERVER['argv'];

$request = function () use ($port, $kind): string {
    try {
        $redis = new Redis();
        if ($kind === 'persistent') {
            $redis->pconnect('127.0.0.1', (int) $port);
        } else {
            $redis->connect('127.0.0.1', (int) $port);
        }
        $isCached = $redis->get('cache:page') !== false || $redis->setex('cache:page', 600, 'row');
        return $isCached ? 'ok' : (string) $redis->getLastError();
    } catch (RedisException $error) {
        return $error->getMessage();
    }
};

$outcome = '';
while ($line = fgets(STDIN)) {
    echo $line === "start\n" ? 'started' : $outcome, "\n";
    if ($line === "start\n") {
        $outcome = $request();
    }
}
