-- Follows a command that may have deleted a key, or left a value that starts with the magic.
-- ARGV has the names of the keys' leases.
for index, key in ipairs(KEYS) do
  local start = redis.pcall('getrange', key, '0', '7')
  if start == '' then redis.pcall('set', ARGV[index], '1:void', 'xx', 'keepttl') end
  if start == MAGIC then redis.pcall('set', key, storable(redis.call('get', key)), 'keepttl') end
end
