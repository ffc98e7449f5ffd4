<?php

declare(strict_types=1);

namespace Clients;

use Redis;
use WP_Object_Cache;

/**
 * Keeps WordPress's object cache in Redis, with the key names and commands of the Redis Object Cache plugin,
 * which no package registry has. The parent class is the copy that lasts for one request.
 */
final class RedisObjectCache extends WP_Object_Cache
{
    private const NOT_PERSISTENT = ['counts', 'plugins', 'theme_json', 'themes'];

    private Redis $redis;

    public function __construct(int $port)
    {
        parent::__construct();
        $this->redis = new Redis();
        $this->redis->connect('127.0.0.1', $port);
        $this->redis->setOption(Redis::OPT_READ_TIMEOUT, 1.0);
    }

    public function get($key, $group = 'default', $force = false, &$found = null): mixed
    {
        if ($this->isRemote($key, $group)) {
            $this->keep($key, $group, $this->redis->get(self::name($key, $group)));
        }
        return parent::get($key, $group, $force, $found);
    }

    public function get_multiple($keys, $group = 'default', $force = false): array
    {
        $remote = array_values(array_filter($keys, fn ($key) => $this->isRemote($key, $group)));
        $stored = $remote ? $this->redis->mGet(array_map(fn ($key) => self::name($key, $group), $remote)) : [];
        array_map(fn ($key, $value) => $this->keep($key, $group, $value), $remote, $stored);
        return array_combine($keys, array_map(fn ($key) => parent::get($key, $group), $keys));
    }

    public function add($key, $data, $group = 'default', $expire = 0): bool
    {
        return !$this->_exists($key, $group) && $this->write($key, $data, $group, $expire, ['nx']);
    }

    public function set($key, $data, $group = 'default', $expire = 0): bool
    {
        return $this->write($key, $data, $group, $expire, []);
    }

    public function delete($key, $group = 'default', $deprecated = false): bool
    {
        parent::delete($key, $group);
        return $this->redis->del(self::name($key, $group)) > 0;
    }

    /** @param list<string> $options */
    private function write(int|string $key, mixed $data, string $group, int $expire, array $options): bool
    {
        $options += $expire > 0 ? ['ex' => $expire] : [];
        $isStored = in_array($group, self::NOT_PERSISTENT)
            || $this->redis->set(self::name($key, $group), serialize($data), $options);
        return $isStored && parent::set($key, $data, $group);
    }

    private function isRemote(int|string $key, string $group): bool
    {
        return !in_array($group, self::NOT_PERSISTENT) && !$this->_exists($key, $group ?: 'default');
    }

    private function keep(int|string $key, string $group, string|false $stored): void
    {
        if ($stored !== false) {
            parent::set($key, unserialize($stored), $group);
        }
    }

    private static function name(int|string $key, string $group): string
    {
        return 'wp:' . ($group ?: 'default') . ':' . strtr((string) $key, ':', '-');
    }
}
