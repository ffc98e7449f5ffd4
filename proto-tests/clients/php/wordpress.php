<?php

// WordPress on MariaDB, whose socket is the second argument. It is loaded once, and each request then gets
// connections and an object cache of its own.

declare(strict_types=1);

use Clients\RedisObjectCache;

require __DIR__ . '/callers.php';

define('ABSPATH', (getenv('WORDPRESS') ?: __DIR__ . '/../wordpress') . '/');
define('DB_HOST', 'localhost:' . $_SERVER['argv'][2]);
const DB_NAME = 'wordpress';
const DB_USER = 'root';
const DB_PASSWORD = '';
const DB_CHARSET = 'utf8mb4';
const DB_COLLATE = '';
const WP_HOME = 'http://localhost';
const WP_SITEURL = WP_HOME;
const WP_INSTALLING = true;
const DISABLE_WP_CRON = true;
const MAIN_QUERY = 'SELECT SQL_CALC_FOUND_ROWS';

/** WordPress would send a mail. */
function wp_new_blog_notification(): void
{
}

function beginRequest(): void
{
    $GLOBALS['wpdb']->db_connect();
    $GLOBALS['wp_object_cache'] = new RedisObjectCache(port());
}

/** Its featured image has been deleted, and WordPress never caches that. */
function publish(string $title): int
{
    $id = wp_insert_post(['post_title' => $title, 'post_status' => 'publish', 'post_author' => 1]);
    update_post_meta($id, '_thumbnail_id', 1_000_000 + $id);
    return $id;
}

/** Goes through the front page's loop, and gives the newest title, with `query` for each main query. */
function visit(): string
{
    beginRequest();
    $words = [];
    add_filter('query', function (string $sql) use (&$words): string {
        if (str_contains($sql, MAIN_QUERY)) {
            $words[] = 'query';
            usleep(100_000);
        }
        return $sql;
    });
    wp();
    $page = [];
    while (have_posts()) {
        the_post();
        $page[] = [get_the_title(), get_the_post_thumbnail(), get_the_category_list(), get_the_tag_list()];
    }
    return implode(' ', [$page[0][0], ...$words]);
}

$_SERVER += ['HTTP_HOST' => 'localhost', 'REQUEST_URI' => '/', 'REQUEST_METHOD' => 'GET'];
$_SERVER['PHP_SELF'] = '/index.php';
$table_prefix = 'wp_';
(new mysqli('localhost', DB_USER, socket: $_SERVER['argv'][2]))->query('CREATE DATABASE ' . DB_NAME);
require ABSPATH . 'wp-settings.php';
require ABSPATH . 'wp-admin/includes/upgrade.php';
require __DIR__ . '/RedisObjectCache.php';
add_filter('pre_http_request', fn () => new WP_Error('offline'));
wp_install('Blog', 'ada', 'ada@example.com', false);
wp_installing(false);
wp_using_ext_object_cache(true);
// Posts of one second would otherwise come in any order.
add_filter('posts_orderby', fn () => 'ID DESC');
array_map(publish(...), array_fill(0, 10, 'old'));

while ($request = fgets(STDIN)) {
    [$verb, $argument] = explode(' ', trim($request));
    beginRequest();
    $outcome = match ($verb) {
        'publish' => ['done' => (bool) ($newest = publish($argument))],
        'edit' => ['done' => (bool) wp_update_post(['ID' => $newest, 'post_title' => $argument])],
        'visit' => together(visit(...), (int) $argument),
    };
    ksort($outcome);
    echo http_build_query($outcome, '', ' '), "\n";
}
