<?php

// Symfony's cache pools, limiter, locks and sessions. On the command line Symfony takes no file
// lock around a fill, so the callers behave like 50 hosts.

declare(strict_types=1);

use Symfony\Component\Cache\Adapter\RedisAdapter;
use Symfony\Component\HttpFoundation\Session\Storage\Handler\RedisSessionHandler;
use Symfony\Component\Lock\LockFactory;
use Symfony\Component\Lock\Store\RedisStore;
use Symfony\Component\RateLimiter\LimiterInterface;
use Symfony\Component\RateLimiter\RateLimiterFactory;
use Symfony\Component\RateLimiter\Storage\CacheStorage;
use Symfony\Contracts\Cache\ItemInterface;

foreach (['Cache', 'HttpFoundation', 'Lock', 'RateLimiter'] as $component) {
    require "Symfony/Component/$component/autoload.php";
}
require __DIR__ . '/callers.php';

function connect(): Redis
{
    return RedisAdapter::createConnection('redis://127.0.0.1:' . port());
}

/** The namespace has the form that FrameworkBundle gives it. */
function pool(string $name): RedisAdapter
{
    return new RedisAdapter(connect(), strtr(substr(base64_encode(hash('sha256', $name, true)), 0, 10), '/', '-'));
}

function limiter(): LimiterInterface
{
    $policy = ['id' => 'api', 'policy' => 'fixed_window', 'limit' => 100, 'interval' => LONG_TTL . ' seconds'];
    return (new RateLimiterFactory($policy, new CacheStorage(pool('cache.rate_limiter'))))->create('192.0.2.1');
}

function tryLock(): string
{
    $locks = new LockFactory(new RedisStore(connect()));
    return $locks->createLock('import', LONG_TTL, autoRelease: false)->acquire() ? 'won' : 'lost';
}

function state(): array
{
    for ($visit = 0; $visit < 50; $visit++) {
        $left = limiter()->consume()->getRemainingTokens();
    }
    $attempts = together(tryLock(...));
    $sessions = new RedisSessionHandler(connect(), ['ttl' => LONG_TTL]);
    $sessions->open('', 'PHPSESSID');
    $sessions->write('kept', 'ada');
    $sessions->write('ended', 'ada');
    $sessions->destroy('ended');
    return [
        'counter' => 100 - $left,
        'holders' => $attempts['won'],
        'user' => $sessions->read('kept'),
        'after_logout' => $sessions->read('ended') ?: 'nobody',
    ];
}

// Loads the classes once, before the callers fork.
pool('cache.app')->delete('post.1');
serve(state(...), fn (Closure $origin) => pool('cache.app')->get(
    'post.1',
    function (ItemInterface $item) use ($origin): string {
        $item->expiresAfter(TTL);
        return $origin();
    },
    // By default Symfony has a random few callers recompute a value that is still a hit, on plain Redis too.
    beta: 0.0,
));
