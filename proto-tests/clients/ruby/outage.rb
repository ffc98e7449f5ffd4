# frozen_string_literal: true

# Requests that ../outages.rs starts one at a time, through redis-rb.

require 'redis'

REDIS = Redis.new(url: "redis://127.0.0.1:#{ARGV.fetch(0)}", timeout: 20)

def request
  REDIS.get('cache:page') || REDIS.setex('cache:page', 600, 'row')
  'ok'
rescue Redis::BaseError => e
  e.inspect
end

$stdout.sync = true
outcome = ''
$stdin.each_line(chomp: true) do |line|
  puts line == 'start' ? 'started' : outcome
  outcome = request if line == 'start'
end
