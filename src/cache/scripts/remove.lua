-- Deletes KEYS[1] if it still starts with ARGV[1].
if redis.call('getrange', KEYS[1], 0, #ARGV[1] - 1) == ARGV[1] then redis.call('del', KEYS[1]) end
