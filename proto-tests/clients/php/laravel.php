<?php

// Laravel's cache, tags, limiter, locks and sessions, with the settings of a new application.

declare(strict_types=1);

use Illuminate\Cache\CacheServiceProvider;
use Illuminate\Cache\RateLimiter;
use Illuminate\Config\Repository;
use Illuminate\Foundation\Application;
use Illuminate\Redis\RedisServiceProvider;
use Illuminate\Session\SessionServiceProvider;
use Illuminate\Session\Store;

require 'Illuminate/autoload.php';
require __DIR__ . '/callers.php';

function boot(): Application
{
    $server = ['host' => '127.0.0.1', 'port' => port()];
    $app = new Application();
    $app['config'] = new Repository([
        'database' => ['redis' => [
            'client' => 'phpredis',
            'options' => ['prefix' => 'laravel_database_'],
            'default' => $server + ['database' => 0],
            'cache' => $server + ['database' => 1],
        ]],
        'cache' => [
            'default' => 'redis',
            'prefix' => 'laravel_cache',
            'stores' => ['redis' => ['driver' => 'redis', 'connection' => 'cache', 'lock_connection' => 'default']],
        ],
        'session' => ['driver' => 'redis', 'lifetime' => 20, 'cookie' => 'laravel_session'],
    ]);
    array_map($app->register(...), [
        RedisServiceProvider::class,
        CacheServiceProvider::class,
        SessionServiceProvider::class,
    ]);
    return $app;
}

function visit(?string $sessionId): Store
{
    $session = boot()['session']->driver();
    $session->setId($sessionId);
    $session->start();
    return $session;
}

function logIn(): string
{
    $session = visit(null);
    $session->put('user', 'ada');
    $session->save();
    return $session->getId();
}

function leftByTagFlush(): int
{
    $keys = array_map(fn (int $id) => "tagged:$id", range(1, 100));
    $posts = boot()['cache']->tags(['posts', 'public']);
    array_map(fn (string $key) => $posts->put($key, 'row', LONG_TTL), $keys);
    boot()['cache']->tags('posts')->flush();
    return count(array_filter($posts->many($keys)));
}

function state(): array
{
    $visitor = sha1('|192.0.2.1');
    // Laravel itself loses hits that race with the first one.
    boot()[RateLimiter::class]->hit($visitor, LONG_TTL);
    together(fn () => (string) boot()[RateLimiter::class]->hit($visitor, LONG_TTL));
    $attempts = together(fn () => boot()['cache']->lock('import', LONG_TTL)->get() ? 'won' : 'lost');
    [$kept, $ended] = [logIn(), logIn()];
    visit($ended)->invalidate();
    return [
        'counter' => boot()[RateLimiter::class]->attempts($visitor) - 1,
        'holders' => $attempts['won'],
        'user' => visit($kept)->get('user'),
        'after_logout' => visit($ended)->get('user', 'nobody'),
        'after_tag_flush' => leftByTagFlush(),
    ];
}

// Loads the classes once, before the callers fork.
boot()['cache']->forget('post:1');
serve(state(...), fn (Closure $origin) => boot()['cache']->remember('post:1', TTL, $origin));
