-- Follows a command that may have left a value starting with the magic.
for _, key in ipairs(#KEYS > 0 and KEYS or ARGV) do
  if start(key):sub(1, 8) == MAGIC then
    redis.call('set', key, storable(redis.call('get', key)), 'keepttl')
  end
end
